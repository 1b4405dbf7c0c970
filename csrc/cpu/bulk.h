// Declares copies, reductions and fingerprints on all threads. No output may overlap another array.
#pragma once

#include <vector>

#include "cpu/kernels.h"

namespace pydevsync::cpu {

void copy_many(const Kernels& kernels, const std::vector<CopyJob>& jobs);
void reduce_many(const Kernels& kernels, const std::vector<ReduceJob>& jobs);
void fingerprint_many(const Kernels& kernels, const std::vector<FingerprintJob>& jobs);

}  // namespace pydevsync::cpu
