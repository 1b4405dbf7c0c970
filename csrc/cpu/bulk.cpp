// Divides copies, reductions and fingerprints among the threads.
#include "cpu/bulk.h"

#include <algorithm>

#include "cpu/host.h"

namespace pydevsync::cpu {
namespace {

// This many elements are worth waking a thread for.
constexpr int64_t kGrain = 32768;
// Above some size memcpy bypasses the cache, which is slower on a page that was just zeroed there.
constexpr int64_t kPieceBytes = 256 << 10;

// Calls body(job, first, end) on ranges that cover all jobs, as if they were one long array.
template <typename Job, typename Body>
void for_each_range(const std::vector<Job>& jobs, int64_t grain, const Body& body) {
  std::vector<int64_t> starts{0};
  for (const Job& job : jobs) starts.push_back(starts.back() + job.count);
  parallel_for(starts.back(), grain, [&](int64_t first, int64_t end) {
    size_t i = std::upper_bound(starts.begin(), starts.end(), first) - starts.begin() - 1;
    for (; starts[i] < end; ++i) {
      body(jobs[i], greater(first, starts[i]) - starts[i], lesser(end, starts[i + 1]) - starts[i]);
    }
  });
}

// Tracks a position in Runs, and moves it forward without dividing.
struct Cursor {
  const Runs& runs;
  const int64_t size;
  char* at;
  int64_t left;  // in this run

  Cursor(const Runs& runs, int code, int64_t index)
      : runs(runs),
        size(size_of_code(code)),
        at(runs.data + runs.offset_of(index) * size),
        left(runs.width - index % runs.width) {}

  void advance(int64_t count) {
    at += count * size;
    left -= count;
    if (left != 0) return;
    at += (runs.pitch - runs.width) * size;
    left = runs.width;
  }
};

}  // namespace

void copy_many(const Kernels& kernels, const std::vector<CopyJob>& jobs) {
  for (const CopyJob& job : jobs) {
    advise_huge_pages(job.to.data, job.to.offset_of(job.count - 1) * size_of_code(job.to_code));
  }
  for_each_range(jobs, 2 * kGrain, [&](const CopyJob& job, int64_t first, int64_t end) {
    Cursor to(job.to, job.to_code, first);
    Cursor from(job.from, job.from_code, first);
    const int64_t piece = kPieceBytes / to.size;
    while (first < end) {
      const int64_t count = std::min({end - first, to.left, from.left, piece});
      if (job.to_code == job.from_code) {
        memcpy(to.at, from.at, count * to.size);
      } else {
        kernels.bulk.cast(to.at, DType{job.to_code}, from.at, DType{job.from_code}, count);
      }
      to.advance(count);
      from.advance(count);
      first += count;
    }
  });
}

void reduce_many(const Kernels& kernels, const std::vector<ReduceJob>& jobs) {
  for (const ReduceJob& job : jobs) {
    for (int i = 0; i < job.outputs; ++i) {
      advise_huge_pages(job.arrays[job.inputs + i], job.count * size_of(job.dtype));
    }
  }
  for_each_range(jobs, kGrain, kernels.bulk.reduce);
}

void fingerprint_many(const Kernels& kernels, const std::vector<FingerprintJob>& jobs) {
  if (jobs.empty()) return;
  for_each_range(jobs, kGrain, [&](const FingerprintJob& job, int64_t first, int64_t end) {
    __atomic_fetch_add(job.sum, kernels.bulk.fingerprint(job, first, end), __ATOMIC_RELAXED);
  });
}

}  // namespace pydevsync::cpu
