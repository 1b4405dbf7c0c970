// Declares copies, reductions and fingerprints on a GPU, with many arrays to a launch. No output
// may overlap an input, and the stream's device must be current.
#pragma once

#include <vector>

#include "common/bulk.h"
#include "common/fingerprint.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// One reduction may have this many inputs and outputs together.
constexpr int kMaxArrays = 400;

// Queues the copies, with one launch for up to kMaxJobs of those that need the same kernel.
void copy_many(cudaStream_t stream, const std::vector<CopyJob>& jobs);

// Queues the reductions. All jobs have the same op and numbers of inputs and outputs. Arrays may be
// on mapped peers.
void reduce_many(cudaStream_t stream, const std::vector<ReduceJob>& jobs);

// Queues the kernel that adds each array's fingerprint to the job's `sum`.
void fingerprint_many(cudaStream_t stream, const std::vector<FingerprintJob>& jobs);

}  // namespace pydevsync::cuda
