// Wraps everything that the kernels use beyond standard C++. csrc/emulator/device.h implements the
// same functions on the host.
#pragma once

#ifdef PDS_EMULATOR
#include "emulator/device.h"
#else

#include <cuda_runtime.h>

#include "common/dtypes.h"

namespace pydevsync::cuda {

#ifdef __CUDACC__
#define PDS_DEVICE __device__ __forceinline__

// Returns the value of the lane whose index differs from ours by `mask`. All 32 lanes must call it.
template <typename T>
PDS_DEVICE T shuffle_xor(T value, int mask) {
  struct Words {
    uint32_t at[sizeof(T) / 4];
  };
  Words words = bit_cast<Words>(value);
#pragma unroll
  for (uint32_t& word : words.at) word = __shfl_xor_sync(0xffffffffu, word, mask);
  return bit_cast<T>(words);
}

// Returns 2^x within 2 units in the last place, and 1 / x within one, on the special-function unit.
// In 16 bits the exact functions would make the kernels wait for arithmetic instead of memory.
PDS_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

PDS_DEVICE float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns log2(x) of a normal x, within 2^-22 or 2 units in the last place, on the same unit.
PDS_DEVICE float fast_log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns a product that the compiler may not fuse with a later subtraction.
PDS_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
PDS_DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

// Loads bulk data from global memory. Here and in `store`, a 16-byte value moves in one
// instruction.
template <typename T>
PDS_DEVICE T load(const T* from) {
  if constexpr (alignof(T) == 16) {
    // A value of its own first: bit_cast straight from memory compiles to loads of single bytes.
    const uint4 words = *reinterpret_cast<const uint4*>(from);
    return bit_cast<T>(words);
  } else {
    return *from;
  }
}

template <typename T>
PDS_DEVICE void store(T* to, T value) {
  if constexpr (alignof(T) == 16) {
    *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(value);
  } else if constexpr (alignof(T) == 8 && sizeof(T) == 8) {
    *reinterpret_cast<uint2*>(to) = bit_cast<uint2>(value);
  } else {
    *to = value;
  }
}

PDS_DEVICE void add_atomically(uint64_t* to, uint64_t value) {
  atomicAdd(reinterpret_cast<unsigned long long*>(to), static_cast<unsigned long long>(value));
}

// Returns the block's dynamic shared memory, as an array of 16-byte values.
PDS_DEVICE uint4* shared_slots() {
  extern __shared__ uint4 slots[];
  return slots;
}

template <typename T>
PDS_DEVICE T load_shared(int slot) {
  return load(reinterpret_cast<const T*>(shared_slots() + slot));
}

template <typename T>
PDS_DEVICE void store_shared(int slot, T value) {
  store(reinterpret_cast<T*>(shared_slots() + slot), value);
}
#endif

// Gets the most shared memory that one block can be given on a device.
inline cudaError_t get_shared_limit(int* bytes, int device) {
  return cudaDeviceGetAttribute(bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
}

// Raises a kernel's limit on dynamic shared memory. Without this, a launch on the current device
// may ask for at most 48 KiB.
template <typename Args>
cudaError_t allow_shared_bytes(void (*kernel)(Args), int bytes) {
  return cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel),
                              cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
}

template <typename Args>
cudaError_t launch_kernel(void (*kernel)(Args), unsigned blocks, unsigned threads,
                          size_t shared_bytes, cudaStream_t stream, Args args) {
  void* pointers[] = {&args};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), blocks, threads, pointers,
                          shared_bytes, stream);
}

}  // namespace pydevsync::cuda
#endif
