// Declares what the CPU back end needs of the machine: instruction sets, threads and huge pages.
#pragma once

#include <atomic>
#include <vector>

#include "cpu/kernels.h"

namespace pydevsync::cpu {

// Returns the kernel sets that this processor can run, fastest first.
const std::vector<const Kernels*>& usable_kernels();

// Holds two functions of torch's stable C interface; Python hands over their addresses. Through
// them the kernels share torch's threads and obey torch.set_num_threads.
struct ThreadPool {
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain,
                          void (*body)(int64_t, int64_t, void*), void* context);
  int32_t (*thread_count)(uint32_t* count);
};
inline ThreadPool thread_pool{};

// Calls body(first, end) on ranges that cover [0, count), each at least `grain` long but the last.
// Threads claim ranges as they come free, since ignored rows make the cost uneven. The ranges
// depend on the number of threads, so a result must not depend on them. `body` must not throw.
template <typename Body>
void parallel_for(int64_t count, int64_t grain, const Body& body) {
  uint32_t threads = 1;
  if (count > grain) thread_pool.thread_count(&threads);
  if (threads == 1) return body(int64_t{0}, count);
  // Long ranges first, so that threads seldom fault on the same huge page; short ones to finish.
  std::atomic<int64_t> next{0};
  auto work = [&] {
    for (int64_t first = next.load(); first < count;) {
      const int64_t end = lesser(count, first + greater(grain, (count - first) / (3 * threads)));
      if (!next.compare_exchange_weak(first, end)) continue;
      body(first, end);
      first = next.load();
    }
  };
  const auto run = [](int64_t, int64_t, void* f) { (*static_cast<decltype(work)*>(f))(); };
  thread_pool.parallel_for(0, lesser<int64_t>(threads, ceil_div(count, grain)), 1, run, &work);
}

// Asks for huge pages behind a new buffer. Call it before the first write, since 4 KiB page faults
// cost more than the kernels do.
void advise_huge_pages(void* data, size_t bytes);

}  // namespace pydevsync::cpu
