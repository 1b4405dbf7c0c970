// Declares cross-entropy on a GPU. Nothing here allocates, waits or uses atomics, so a result has
// the same bits on every run and every call can be captured in a graph.
#pragma once

#include "common/loss.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

int64_t stats_scratch_bytes(const LossProblem& p);
// Writes RowStats[rows]. `scratch` holds stats_scratch_bytes(p).
void row_stats(DeviceStream stream, const LossProblem& p, void* stats, void* scratch);

int64_t finish_scratch_bytes(int64_t rows);
// Writes the loss, the divisor and SavedRow[rows]. `scratch` holds finish_scratch_bytes(p.rows).
void finish_rows(DeviceStream stream, const FinishProblem& p, void* scratch);

// Writes the gradient of the logits from the saved rows.
void row_gradient(DeviceStream stream, const GradientProblem& p);

// Returns whether stats_and_gradient takes these logits. It needs whole rows, and writes over them.
bool reads_once(const LossProblem& p);
// Writes RowStats[rows], and the gradient over the logits, from one read of them.
void stats_and_gradient(DeviceStream stream, const GradientProblem& g, void* stats);
// Multiplies such a gradient in place by a factor that was not known when it was written.
void scale(DeviceStream stream, const ScaleProblem& p);

}  // namespace pydevsync::cuda
