// Defines the element types, and exact scalar conversions between them. Throughout csrc, T is the
// type in which elements are stored, and A is the type of the arithmetic on them.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

// Always inlined: the CPU kernels are compiled once per instruction set, and an out-of-line copy
// of a shared function could be linked in its AVX-512 form.
#ifdef __CUDACC__
#define PDS_INLINE __host__ __device__ __forceinline__
#else
#define PDS_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace pydevsync {

// The numbers are those of DTYPE_CODES in pydevsync/_backends/memory.py.
enum class DType : int { kFloat32 = 0, kFloat64 = 1, kBFloat16 = 2, kFloat16 = 3 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Arithmetic on elements of type T is done in this type: double for double, and otherwise float.
template <typename T>
using ComputeType = std::conditional_t<std::is_same_v<T, double>, double, float>;

template <typename To, typename From>
PDS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

template <typename T>
PDS_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

// Returns `a` when `b` is NaN.
template <typename T>
PDS_INLINE T greater(T a, T b) {
  return b > a ? b : a;
}

PDS_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

PDS_INLINE int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Converts an element to its compute type, which is exact.
PDS_INLINE float widen(float x) { return x; }
PDS_INLINE double widen(double x) { return x; }
PDS_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

PDS_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(x.bits));
#else
  const uint32_t magnitude = uint32_t{x.bits & 0x7fffu} << 13;
  const uint32_t exponent = magnitude & 0x0f800000u;
  const uint32_t rebiased = magnitude + (exponent == 0x0f800000u ? 0x70000000u : 0x38000000u);
  const uint32_t subnormal =
      bit_cast<uint32_t>(bit_cast<float>(magnitude + 0x38800000u) - 0x1p-14f);
  return bit_cast<float>((exponent ? rebiased : subnormal) | uint32_t{x.bits & 0x8000u} << 16);
#endif
}

// Converts from the compute type to T. It rounds to nearest, ties to even, as torch does.
template <typename T>
PDS_INLINE T narrow(ComputeType<T> x) {
  return x;
}

template <>
PDS_INLINE BFloat16 narrow<BFloat16>(float x) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x);
  return {static_cast<uint16_t>(x == x ? (bits + 0x7fffu + (bits >> 16 & 1)) >> 16 : 0x7fc0u)};
#endif
}

template <>
PDS_INLINE Float16 narrow<Float16>(float x) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(x))};
#else
  const uint32_t bits = bit_cast<uint32_t>(x) & 0x7fffffffu;
  const uint32_t special = bits > 0x7f800000u ? 0x7e00u : 0x7c00u;
  // Adding 0.5 leaves a subnormal's digits, correctly rounded, at the low end of the mantissa.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(bits) + 0.5f) - 0x3f000000u;
  const uint32_t normal = (bits + 0xc8000fffu + (bits >> 13 & 1)) >> 13;
  const uint32_t magnitude = bits >= 0x47800000u  ? special
                             : bits < 0x38800000u ? subnormal
                                                  : normal;
  return {static_cast<uint16_t>(magnitude | (bit_cast<uint32_t>(x) >> 16 & 0x8000u))};
#endif
}

// Reads one element of an array whose type is known only at run time.
template <typename A>
PDS_INLINE A read_as(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  if (dtype == DType::kBFloat16) return widen(static_cast<const BFloat16*>(data)[index]);
  if (dtype == DType::kFloat16) return widen(static_cast<const Float16*>(data)[index]);
  return static_cast<A>(static_cast<const double*>(data)[index]);
}

// Writes one element of an array whose type is known only at run time.
template <typename A>
PDS_INLINE void write_as(void* data, DType dtype, int64_t index, A value) {
  const float single = static_cast<float>(value);
  if (dtype == DType::kFloat32) static_cast<float*>(data)[index] = single;
  if (dtype == DType::kBFloat16) static_cast<BFloat16*>(data)[index] = narrow<BFloat16>(single);
  if (dtype == DType::kFloat16) static_cast<Float16*>(data)[index] = narrow<Float16>(single);
  if (dtype == DType::kFloat64) static_cast<double*>(data)[index] = value;
}

PDS_INLINE DType compute_dtype(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

// Calls `body` with a value of the C++ type that `dtype` names.
template <typename Body>
inline __attribute__((always_inline)) void with_type(DType dtype, Body&& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat64:
      return body(double{});
    case DType::kBFloat16:
      return body(BFloat16{});
    case DType::kFloat16:
      return body(Float16{});
  }
}

}  // namespace pydevsync
