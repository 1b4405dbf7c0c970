// Declares cross-entropy on the CPU. The bits of a result do not depend on the number of threads.
#pragma once

#include "cpu/kernels.h"

namespace pydevsync::cpu {

// Writes RowStats[rows].
void row_stats(const Kernels& kernels, const LossProblem& p, void* stats);
// Writes the loss, the divisor and SavedRow[rows].
void finish_rows(const FinishProblem& p);
// Writes the gradient of the logits from the saved rows.
void row_gradient(const Kernels& kernels, const GradientProblem& p);

// Returns whether stats_and_gradient suits these logits. It needs whole rows, and writes over them.
bool reads_once(const Kernels& kernels, const LossProblem& p);
// Writes RowStats[rows], and the gradient over the logits, from one read of them.
void stats_and_gradient(const Kernels& kernels, const GradientProblem& g, void* stats);
// Multiplies such a gradient in place by a factor that was not known when it was written.
void scale(const Kernels& kernels, const ScaleProblem& p);

// Returns the index of the first label that is neither a class nor ignored, or -1.
int64_t first_bad_label(const int64_t* labels, int64_t count, int64_t classes,
                        int64_t ignore_index);

// Runs `kernel` on all rows, divided among the threads. Each row must have at least one class.
void for_each_token(TokenKernel kernel, const TokenProblem& p);

}  // namespace pydevsync::cpu
