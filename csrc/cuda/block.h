// Provides two building blocks of the kernels: 16-byte packs, and merging a value over a group of
// threads.
#pragma once

#include "cuda/runtime.h"

namespace pydevsync::cuda {

template <typename T>
constexpr int kPack = 16 / sizeof(T);

// Holds the elements that one 16-byte load or store moves.
template <typename T>
struct alignas(16) Pack {
  T at[kPack<T>];
};

template <typename T>
PDS_DEVICE Pack<T> load_pack(const T* from) {
  return load(reinterpret_cast<const Pack<T>*>(from));
}

template <typename T>
PDS_DEVICE void store_pack(T* to, Pack<T> pack) {
  store(reinterpret_cast<Pack<T>*>(to), pack);
}

// Returns how many elements lie before the next 16-byte boundary.
template <typename T>
PDS_DEVICE int to_boundary(const T* address) {
  return static_cast<int>((0 - reinterpret_cast<uintptr_t>(address)) % 16 / sizeof(T));
}

// Merges `value` over each run of `lanes` threads, a power of two up to 32. All get the result.
template <typename Value>
PDS_DEVICE Value merge_over_warp(Value value, int lanes) {
  for (int mask = 1; mask < lanes; mask *= 2) value.merge(shuffle_xor(value, mask));
  return value;
}

// Merges `value` over each run of `group` threads, a power of two, in a fixed order. The first
// thread of a run gets the result. Every thread of the block must call it, once per kernel.
template <typename Value>
PDS_DEVICE Value merge_over_group(Value value, int group) {
  value = merge_over_warp(value, lesser(group, 32));
  if (group <= 32) return value;
  __shared__ Value of_warp[kThreads / 32];
  const int warp = threadIdx.x / 32;
  if (threadIdx.x % 32 == 0) of_warp[warp] = value;
  __syncthreads();  // else a group's first thread reads a warp's slot before it is written
  if ((threadIdx.x & (group - 1)) == 0) {
    for (int other = 1; other < group / 32; ++other) value.merge(of_warp[warp + other]);
  }
  return value;
}

}  // namespace pydevsync::cuda
