// Schedules the fibers of a grid: one block at a time, and within it one warp at a time.

// macOS declares ucontext only on request, and calls it deprecated.
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#pragma clang diagnostic ignored "-Wdeprecated-declarations"
#endif

#include "emulator/fibers.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#else
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

// Clang has the builtins only on x86. The C library's pair makes no system call either.
#if defined(__clang__) && !defined(__x86_64__)
using ResumePoint = jmp_buf;
#define PDS_SETJMP _setjmp
#define PDS_LONGJMP _longjmp
#else
using ResumePoint = void* [5];
#define PDS_SETJMP __builtin_setjmp
#define PDS_LONGJMP __builtin_longjmp
#endif

namespace pydevsync::emulator {
namespace {

enum class State { kReady, kAtShuffle, kAtBarrier, kDone };

// Holds a stack, and the point at which to resume on it.
struct Context {
  ResumePoint resume_at;
  const void* stack;
  size_t stack_bytes;
};

// Represents one CUDA thread. Fibers are reused by every block and launch.
struct Fiber {
  Context context;
  State state;
  const void* sent;  // the operands of a pending shuffle
  void* received;
  size_t bytes;
  int mask;
};

constexpr size_t kStackBytes = 64 << 10;
Context scheduler;
std::vector<std::unique_ptr<Fiber>> fibers;
const std::function<void()>* current_kernel;

// Resumes a context. swapcontext makes a system call on each switch, so it only starts a fiber;
// setjmp and longjmp, which are many times quicker, do the rest.
__attribute__((noinline, no_sanitize("address"))) void jump(Context& to) {
  PDS_LONGJMP(to.resume_at, 1);
}

// Suspends `from` and resumes `to`, or enters it for the first time through `start`.
__attribute__((noinline, no_sanitize("address"))) void switch_context(Context& from, Context& to,
                                                                      ucontext_t* start = nullptr) {
  [[maybe_unused]] void* fake_stack = nullptr;
  if (PDS_SETJMP(from.resume_at) == 0) {
    __sanitizer_start_switch_fiber(&fake_stack, to.stack, to.stack_bytes);
    if (start) {
      setcontext(start);
    } else {
      jump(to);
    }
  }
  __sanitizer_finish_switch_fiber(fake_stack, &to.stack, &to.stack_bytes);
}

// Returns control to the scheduler, and leaves the calling fiber in `state`.
void yield(State state) {
  Fiber& fiber = *fibers[threadIdx.x];
  fiber.state = state;
  switch_context(fiber.context, scheduler);
}

void fiber_main() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (;;) {
    yield(State::kDone);
    (*current_kernel)();
  }
}

// Creates a fiber, and runs it until it waits for its first kernel.
void add_fiber() {
  threadIdx.x = fibers.size();
  Fiber& fiber = *fibers.emplace_back(std::make_unique<Fiber>());
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = new char[kStackBytes];
  start.uc_stack.ss_size = kStackBytes;
  fiber.context.stack = start.uc_stack.ss_sp;
  fiber.context.stack_bytes = kStackBytes;
  makecontext(&start, fiber_main, 0);
  switch_context(scheduler, fiber.context, &start);
}

// Returns the numbers below `count` in the order that `order` selects.
std::vector<unsigned> run_order(unsigned count) {
  static std::mt19937 random;
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::kBackward) std::reverse(indices.begin(), indices.end());
  if (order == Order::kShuffled) std::shuffle(indices.begin(), indices.end(), random);
  return indices;
}

// Runs a warp until each of its threads is done or at the barrier. Returns false if only some of
// them reach a shuffle.
bool run_warp(unsigned first, const std::vector<unsigned>& lanes) {
  for (;;) {
    unsigned shuffling = 0;
    for (const unsigned lane : lanes) {
      threadIdx.x = first + lane;
      Fiber& fiber = *fibers[threadIdx.x];
      if (fiber.state == State::kReady) switch_context(scheduler, fiber.context);
      if (fiber.state == State::kAtShuffle) ++shuffling;
    }
    if (shuffling != 32) return shuffling == 0;
    for (const unsigned lane : lanes) {
      Fiber& fiber = *fibers[first + lane];
      std::memcpy(fiber.received, fibers[first + (lane ^ fiber.mask)]->sent, fiber.bytes);
      fiber.state = State::kReady;
    }
  }
}

// Runs a block to its end. Returns false if only some threads reach a barrier or shuffle.
bool run_block(unsigned threads) {
  const std::vector<unsigned> lanes = run_order(32);
  for (;;) {
    for (unsigned thread = 0; thread < threads; ++thread) fibers[thread]->state = State::kReady;
    for (const unsigned warp : run_order(threads / 32)) {
      if (!run_warp(warp * 32, lanes)) return false;
    }
    const auto waiting = std::count_if(fibers.begin(), fibers.begin() + threads, [](auto& fiber) {
      return fiber->state == State::kAtBarrier;
    });
    if (waiting != threads) return waiting == 0;
  }
}

}  // namespace

bool run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel) {
  while (fibers.size() < threads) add_fiber();
  current_kernel = &kernel;
  for (const unsigned block : run_order(blocks)) {
    blockIdx.x = block;
    if (run_block(threads)) continue;
    fibers.clear();  // they are stuck inside the kernel
    return false;
  }
  return true;
}

void block_barrier() { yield(State::kAtBarrier); }

void shuffle_xor(const void* value, void* result, size_t bytes, int mask) {
  Fiber& fiber = *fibers[threadIdx.x];
  fiber.sent = value;
  fiber.received = result;
  fiber.bytes = bytes;
  fiber.mask = mask;
  yield(State::kAtShuffle);
}

}  // namespace pydevsync::emulator
