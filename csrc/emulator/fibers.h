// Runs a grid on the host, with one fiber for each CUDA thread.
#pragma once

#include <cstddef>
#include <functional>

namespace pydevsync::emulator {

struct Index {
  unsigned x;
};
inline Index blockIdx;
inline Index threadIdx;

// Selects the order in which blocks, and the warps of a block, take their turns. A warp runs as far
// as it can before the next starts, so a missing barrier gives a wrong result in at least one
// order.
enum class Order : int { kForward = 0, kBackward = 1, kShuffled = 2 };
inline Order order = Order::kForward;

// Runs `kernel` once for each thread of each block. Returns false if threads were left waiting for
// others that never came. Only one caller may be in it at a time.
bool run_grid(unsigned blocks, unsigned threads, const std::function<void()>& kernel);

// A kernel calls these two in place of __syncthreads and __shfl_xor_sync.
void block_barrier();
void shuffle_xor(const void* value, void* result, size_t bytes, int mask);

}  // namespace pydevsync::emulator
