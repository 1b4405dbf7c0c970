// Copies, reductions and fingerprints on a GPU, many arrays to a launch. Outputs overlap no input.
// The stream's device must be current.
#pragma once

#include <vector>

#include "common/bulk.h"
#include "common/fingerprint.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// The most inputs plus outputs of one reduction.
constexpr int kMaxArrays = 400;

void copy_many(cudaStream_t stream, const std::vector<CopyJob>& jobs);

// All jobs have the same op and numbers of inputs and outputs. Arrays may be on mapped peers.
void reduce_many(cudaStream_t stream, const std::vector<ReduceJob>& jobs);

void fingerprint_many(cudaStream_t stream, const std::vector<FingerprintJob>& jobs);

}  // namespace pydevsync::cuda
