// Implements csrc/cuda/device.h on the host, so that the same kernels compile as ordinary C++.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <vector>

#include "common/dtypes.h"
#include "emulator/fibers.h"
#include "emulator/runtime.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time
#define PDS_DEVICE inline

namespace pydevsync::cuda {

using emulator::blockIdx;
using emulator::threadIdx;
using std::fma;
using std::fmax;

inline void __syncthreads() { emulator::block_barrier(); }

template <typename T>
T shuffle_xor(T value, int mask) {
  T result;
  emulator::shuffle_xor(&value, &result, sizeof(T), mask);
  return result;
}

inline float fast_exp2(float x) {
  const float result = exp2f(x);
  return result < 0x1p-126f ? 0 : result;
}

inline float fast_reciprocal(float x) { return 1 / x; }

inline float fast_log2(float x) { return log2f(x); }

template <typename A>
A rounded_product(A a, A b) {
  return a * b;
}

template <typename T>
T load(const T* from) {
  return emulator::access(from, sizeof(T), alignof(T), false) ? *from : T{};
}

template <typename T>
void store(T* to, T value) {
  if (emulator::access(to, sizeof(T), alignof(T), true)) *to = value;
}

// No other thread of the launch runs between the load and the store.
inline void add_atomically(uint64_t* to, uint64_t value) { store(to, load(to) + value); }

// Dynamic shared memory has exactly the size of the launch, for the sake of AddressSanitizer.
inline thread_local std::vector<char> shared_memory;
inline thread_local std::map<const void*, size_t> allowed_shared_bytes;

template <typename T>
T load_shared(int slot) {
  T value;
  memcpy(&value, shared_memory.data() + slot * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void store_shared(int slot, T value) {
  memcpy(shared_memory.data() + slot * sizeof(T), &value, sizeof(T));
}

// Reports the limit of a T4, which is the smallest.
inline cudaError_t get_shared_limit(int* bytes, int) {
  *bytes = 64 << 10;
  return cudaSuccess;
}

template <typename Args>
cudaError_t allow_shared_bytes(void (*kernel)(Args), int bytes) {
  allowed_shared_bytes[reinterpret_cast<const void*>(kernel)] = bytes;
  return cudaSuccess;
}

// Runs the kernel at once, with shared memory that reads as NaN until it is written.
template <typename Args>
cudaError_t launch_kernel(void (*kernel)(Args), unsigned blocks, unsigned threads,
                          size_t shared_bytes, cudaStream_t stream, Args args) {
  const size_t allowed = allowed_shared_bytes[reinterpret_cast<const void*>(kernel)];
  if (shared_bytes > greater<size_t>(allowed, 48 << 10)) return cudaErrorLaunchFailure;
  shared_memory = std::vector<char>(shared_bytes, -1);
  emulator::note_launch(reinterpret_cast<const void*>(kernel));
  return emulator::launch(blocks, threads, stream, [&] { kernel(args); });
}

}  // namespace pydevsync::cuda
