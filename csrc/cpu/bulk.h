// Copies and reductions on all threads. Outputs overlap neither each other nor any input.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace pydevsync::cpu {

void copy_many(const Kernels& kernels, const std::vector<CopyJob>& jobs);
void reduce_many(const Kernels& kernels, const std::vector<ReduceJob>& jobs);

}  // namespace pydevsync::cpu
