// Shares the blocks of one launch among jobs. The table travels as the kernel's argument, so
// nothing is allocated or uploaded for it.
#pragma once

#include "cuda/runtime.h"

namespace pydevsync::cuda {

constexpr int kMaxJobs = 60;
// Each thread takes this many units, and loads them all before it stores one.
constexpr int kUnitsPerThread = 4;
constexpr int kUnitsPerBlock = kUnitsPerThread * kThreads;

// Holds what a thread moves in one instruction.
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Unit {
  T at[kCount];
};

// Holds the first block of each job in a launch.
struct BlockTable {
  int jobs = 0;
  int starts[kMaxJobs + 1] = {};

  int blocks() const { return starts[jobs]; }

  // Gives a new job blocks enough for its units, and returns the job's index.
  int add(int64_t units) {
    const int64_t end = blocks() + ceil_div(units, kUnitsPerBlock);
    if (end > INT32_MAX) throw std::length_error("a launch needs more than 2^31 - 1 blocks");
    starts[jobs + 1] = static_cast<int>(end);
    return jobs++;
  }

  // Returns the job to which the calling block belongs, by binary search.
  PDS_DEVICE int job_of_block() const {
    int low = 0;
    for (int high = jobs; high - low > 1;) {
      const int middle = (low + high) / 2;
      if (starts[middle] <= static_cast<int>(blockIdx.x)) {
        low = middle;
      } else {
        high = middle;
      }
    }
    return low;
  }

  // Returns the calling thread's first unit. Its others follow at intervals of kThreads.
  PDS_DEVICE int64_t first_unit(int job) const {
    return (int64_t{blockIdx.x} - starts[job]) * kUnitsPerBlock + threadIdx.x;
  }
};

}  // namespace pydevsync::cuda
