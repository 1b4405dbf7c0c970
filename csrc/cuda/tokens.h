// The token statistics and the divergences on a GPU. As in cuda/loss.h, nothing here allocates,
// waits or uses atomics.
#pragma once

#include "common/tokens.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// Writes TokenRow[rows]. `scratch` holds token_scratch_bytes(p).
int64_t token_scratch_bytes(const TokenProblem& p);
void token_stats(DeviceStream stream, const TokenProblem& p, void* scratch);
void token_gradient(DeviceStream stream, const TokenProblem& p);

// Writes DivergenceRow[rows]. `scratch` holds divergence_scratch_bytes(p).
int64_t divergence_scratch_bytes(const TokenProblem& p);
void divergence_stats(DeviceStream stream, const TokenProblem& p, void* scratch);
void divergence_gradient(DeviceStream stream, const TokenProblem& p);

}  // namespace pydevsync::cuda
