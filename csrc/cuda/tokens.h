// Declares the token statistics and the divergences on a GPU. As in cuda/loss.h, nothing here
// allocates, waits or uses atomics.
#pragma once

#include "common/tokens.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

int64_t token_scratch_bytes(const TokenProblem& p);
// Writes TokenRow[rows]. `scratch` holds token_scratch_bytes(p).
void token_stats(DeviceStream stream, const TokenProblem& p, void* scratch);
// Writes the gradient of the logits to `p.out`, from the rows that token_stats wrote.
void token_gradient(DeviceStream stream, const TokenProblem& p);

int64_t divergence_scratch_bytes(const TokenProblem& p);
// Writes DivergenceRow[rows]. `scratch` holds divergence_scratch_bytes(p).
void divergence_stats(DeviceStream stream, const TokenProblem& p, void* scratch);
// Writes the gradient of the student's logits to `p.out`, from the rows that divergence_stats
// wrote.
void divergence_gradient(DeviceStream stream, const TokenProblem& p);

}  // namespace pydevsync::cuda
