// Computes the fingerprints of many arrays in one launch. common/fingerprint.h defines them.
//
// Each block sums a stretch of one array, and adds that to the array's result. Integers wrap, so
// the order in which blocks arrive does not show.
//
// Cost: each byte is read once, 16 at a time if the array's address allows.
#include "cuda/block.h"
#include "cuda/bulk.h"
#include "cuda/table.h"

namespace pydevsync::cuda {
namespace {

// A unit is two words. A block takes this many times the usual share of units, 64 KiB in all, so
// that the atomic additions to one address do not set the pace.
constexpr int kRounds = 4;
constexpr int kUnitBytes = 2 * kWordBytes;
using Words = Pack<uint64_t>;

struct Table {
  BlockTable blocks;
  FingerprintJob jobs[kMaxJobs];
};

struct Sum {
  uint64_t value;

  PDS_DEVICE void merge(Sum other) { value += other.value; }
};

// Reads up to a word's bytes in pieces, for the end of an array and for one that is not aligned.
template <typename Piece>
PDS_DEVICE uint64_t load_word(const char* from, int64_t bytes) {
  constexpr int kSize = sizeof(Piece);
  uint64_t word = 0;
#pragma unroll
  for (int at = 0; at < kWordBytes; at += kSize) {
    if (at < bytes) word |= uint64_t{load(reinterpret_cast<const Piece*>(from + at))} << (8 * at);
  }
  return word;
}

// Sums this thread's part of a round that is whole and aligned. All loads start before any is used.
PDS_DEVICE uint64_t sum_of_units(const FingerprintJob& job, int64_t first_unit) {
  Words units[kUnitsPerThread];
#pragma unroll
  for (int k = 0; k < kUnitsPerThread; ++k) {
    units[k] = load(reinterpret_cast<const Words*>(job.data) + first_unit + k * kThreads);
  }
  const uint64_t first_key = key_of_word(2 * first_unit);
  uint64_t sum = 0;
#pragma unroll
  for (int k = 0; k < kUnitsPerThread; ++k) {
    const uint64_t key = first_key + 2 * k * kThreads * kKeyStep;
    sum += scramble(units[k].at[0] + key) + scramble(units[k].at[1] + key + kKeyStep);
  }
  return sum;
}

// Sums this thread's part of any other round.
template <typename Piece>
PDS_DEVICE uint64_t sum_of_words(const FingerprintJob& job, int64_t first_word) {
  const int64_t end = lesser(job.count, first_word + 2 * kUnitsPerBlock);
  uint64_t sum = 0;
#pragma unroll 2
  for (int64_t index = first_word + threadIdx.x; index < end; index += kThreads) {
    const int64_t offset = index * kWordBytes;
    sum += scramble(load_word<Piece>(job.data + offset, job.bytes - offset) + key_of_word(index));
  }
  return sum;
}

// Adds this block's rounds to the fingerprint of the job to which the block belongs.
__global__ void __launch_bounds__(kThreads)
    fingerprint_kernel(const __grid_constant__ Table table) {
  const int index = table.blocks.job_of_block();
  const FingerprintJob& job = table.jobs[index];
  const uintptr_t address = reinterpret_cast<uintptr_t>(job.data);
  const int64_t block = int64_t{blockIdx.x} - table.blocks.starts[index];
  Sum sum{0};
#pragma unroll 1
  for (int round = 0; round < kRounds; ++round) {
    const int64_t first_unit = (block * kRounds + round) * kUnitsPerBlock;
    if (address % kUnitBytes == 0 && (first_unit + kUnitsPerBlock) * kUnitBytes <= job.bytes) {
      sum.value += sum_of_units(job, first_unit + threadIdx.x);
    } else if ((address | job.bytes) % 4 == 0) {
      sum.value += sum_of_words<uint32_t>(job, 2 * first_unit);
    } else if ((address | job.bytes) % 2 == 0) {
      sum.value += sum_of_words<uint16_t>(job, 2 * first_unit);
    } else {
      sum.value += sum_of_words<uint8_t>(job, 2 * first_unit);
    }
  }
  sum = merge_over_group(sum, kThreads);
  if (threadIdx.x == 0) add_atomically(job.sum, sum.value);
}

}  // namespace

void fingerprint_many(cudaStream_t stream, const std::vector<FingerprintJob>& jobs) {
  Table table{};
  const auto flush = [&] {
    launch(fingerprint_kernel, table.blocks.blocks(), stream, table);
    table.blocks = {};
  };
  for (const FingerprintJob& job : jobs) {
    table.jobs[table.blocks.add(ceil_div(job.bytes, kUnitBytes * kRounds))] = job;
    if (table.blocks.jobs == kMaxJobs) flush();
  }
  flush();
}

}  // namespace pydevsync::cuda
