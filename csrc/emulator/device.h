// csrc/cuda/device.h for the host: the same kernels then compile as ordinary C++.
#pragma once

#include <cmath>
#include <functional>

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
using std::fmax;

inline void __syncthreads() { emulator::block_barrier(); }

template <typename T>
T shuffle_xor(T value, int mask) {
  T result;
  emulator::shuffle_xor(&value, &result, sizeof(T), mask);
  return result;
}

inline float exp_nonpositive(float x) {
  const float result = exp2f(x * 1.4426950408889634f);
  return result < 0x1p-126f ? 0 : result;
}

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

template <typename Args>
cudaError_t launch_kernel(void (*kernel)(Args), unsigned blocks, unsigned threads,
                          cudaStream_t stream, Args args) {
  emulator::note_launch(reinterpret_cast<const void*>(kernel));
  return emulator::launch(blocks, threads, stream, [&] { kernel(args); });
}

}  // namespace pydevsync::cuda
