// Cross-entropy on a GPU. Nothing here allocates, waits or uses atomics, so a result has the same
// bits on every run and every call can be captured in a graph.
#pragma once

#include "common/loss.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// Writes RowStats[rows]. `scratch` holds stats_scratch_bytes(p).
int64_t stats_scratch_bytes(const LossProblem& p);
void row_stats(DeviceStream stream, const LossProblem& p, void* stats, void* scratch);

int64_t finish_scratch_bytes(int64_t rows);
void finish_rows(DeviceStream stream, const FinishProblem& p, void* scratch);

void row_gradient(DeviceStream stream, const GradientProblem& p);

// Whether stats_and_gradient takes these logits. It needs whole rows, and writes over them.
bool reads_once(const LossProblem& p);
void stats_and_gradient(DeviceStream stream, const GradientProblem& g, void* stats);
void scale(DeviceStream stream, const ScaleProblem& p);

}  // namespace pydevsync::cuda
