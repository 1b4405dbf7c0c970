// Defines one vector type, on the vector extensions of GCC and Clang. Files that include this are
// compiled once per instruction set, each time into the namespace PDS_ISA.
#pragma once

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#elif defined(PDS_NEON)
#include <arm_neon.h>
#endif

// Every compiler for 64-bit ARM defines __ARM_NEON, so the build defines PDS_NEON for one set. The
// portable set then runs the same source on every processor.
#if defined(__AVX2__) || defined(PDS_NEON)
#define PDS_HAS_FMA
#endif

#include "common/dtypes.h"

#define PDS_LAMBDA __attribute__((always_inline))

namespace pydevsync::cpu::PDS_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

#if defined(PDS_HAS_FMA)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

template <typename T, int kCount>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * kCount)));
};

template <typename A>
constexpr int kLanes = kVectorBytes / sizeof(A);
template <typename A>
using Vec = typename VectorOf<A, kLanes<A>>::type;
template <typename A>
using Bits = Vec<std::conditional_t<sizeof(A) == 8, uint64_t, uint32_t>>;
using Halves = VectorOf<uint16_t, kLanes<float>>::type;

// Returns a vector with `x` in every lane.
template <typename A>
PDS_INLINE Vec<A> splat(A x) {
  return x - Vec<A>{};
}

// Returns a * b + c. The build turns contraction off, so these are the only fused operations.
PDS_INLINE Vec<float> multiply_add(Vec<float> a, Vec<float> b, Vec<float> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(PDS_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

PDS_INLINE Vec<double> multiply_add(Vec<double> a, Vec<double> b, Vec<double> c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_pd(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_pd(a, b, c);
#elif defined(PDS_NEON)
  return vfmaq_f64(c, a, b);
#else
  return a * b + c;
#endif
}

// Returns the larger value in each lane, or `a` where either is NaN.
PDS_INLINE Vec<float> max_of(Vec<float> a, Vec<float> b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, b, a);
#elif defined(__AVX2__)
  return _mm256_max_ps(b, a);
#elif defined(__SSE2__)
  return _mm_max_ps(b, a);
#else
  return b > a ? b : a;
#endif
}

PDS_INLINE Vec<double> max_of(Vec<double> a, Vec<double> b) { return b > a ? b : a; }

// Raises the lanes of `v` to a `floor` that is not NaN, and keeps their NaNs. NEON's maximum keeps
// a NaN of either operand, so it can serve here but not in max_of.
template <typename A>
PDS_INLINE Vec<A> at_least(Vec<A> v, A floor) {
#if defined(PDS_NEON)
  if constexpr (sizeof(A) == 4) {
    return vmaxq_f32(v, splat(floor));
  } else {
    return vmaxq_f64(v, splat(floor));
  }
#else
  return max_of(v, splat(floor));
#endif
}

// Combines the lanes of `v` pairwise, always in the same order.
template <typename A, int kCount = kLanes<A>, typename Combine>
PDS_INLINE A fold(typename VectorOf<A, kCount>::type v, Combine combine) {
  if constexpr (kCount == 2) {
    return combine(v[0], v[1]);
  } else {
    typename VectorOf<A, kCount / 2>::type halves[2];
    memcpy(halves, &v, sizeof(v));
    return fold<A, kCount / 2>(combine(halves[0], halves[1]), combine);
  }
}

template <typename A>
PDS_INLINE A sum_of_lanes(Vec<A> v) {
  return fold<A>(v, [](auto a, auto b) PDS_LAMBDA { return a + b; });
}

template <typename A>
PDS_INLINE A max_of_lanes(Vec<A> v) {
  return fold<A>(v, [](auto a, auto b) PDS_LAMBDA { return b > a ? b : a; });
}

// Says that every lane of a vector is in use. For the tail of an array, a `count` is an int
// instead.
struct Whole {};

template <typename A>
PDS_INLINE Vec<A> first_lanes(Vec<A> v, Whole, A) {
  return v;
}

// Returns the first `count` lanes of `v`, with `rest` in the others.
template <typename A>
PDS_INLINE Vec<A> first_lanes(Vec<A> v, int count, A rest) {
  Vec<A> lane;
  for (int i = 0; i < kLanes<A>; ++i) lane[i] = static_cast<A>(i);
  return lane < static_cast<A>(count) ? v : splat(rest);
}

template <typename Raw, typename T>
PDS_INLINE Raw load_raw(const T* from, Whole) {
  Raw raw;
  memcpy(&raw, from, sizeof(raw));
  return raw;
}

// Loads the bits of `count` elements, fewer than fill Raw, and zeros the rest.
template <typename Raw, typename T>
PDS_INLINE Raw load_raw(const T* from, int count) {
#if defined(__AVX512F__)
  const uint64_t mask = (uint64_t{1} << count * sizeof(T)) - 1;
  if constexpr (sizeof(Raw) == 64) {
    return bit_cast<Raw>(_mm512_maskz_loadu_epi8(mask, from));
  } else {
    return bit_cast<Raw>(_mm256_maskz_loadu_epi8(static_cast<uint32_t>(mask), from));
  }
#else
  Raw raw{};
  memcpy(&raw, from, count * sizeof(T));
  return raw;
#endif
}

template <typename Raw, typename T>
PDS_INLINE void store_raw(T* to, Raw raw, Whole) {
  memcpy(to, &raw, sizeof(raw));
}

// Stores the bits of the first `count` elements, fewer than fill Raw.
template <typename Raw, typename T>
PDS_INLINE void store_raw(T* to, Raw raw, int count) {
#if defined(__AVX512F__)
  const uint64_t mask = (uint64_t{1} << count * sizeof(T)) - 1;
  if constexpr (sizeof(Raw) == 64) {
    _mm512_mask_storeu_epi8(to, mask, bit_cast<__m512i>(raw));
  } else {
    _mm256_mask_storeu_epi8(to, static_cast<uint32_t>(mask), bit_cast<__m256i>(raw));
  }
#else
  memcpy(to, &raw, count * sizeof(T));
#endif
}

// Stores a whole vector, at an address aligned to its size, without first reading the cache line.
// Other threads may read it only after finish_streaming(). ARM's cores do so by themselves when
// they see whole lines being written, so they take an ordinary store.
template <typename Raw>
PDS_INLINE void stream_raw(void* to, Raw raw) {
  static_assert(sizeof(Raw) == kVectorBytes);
#if defined(__AVX512F__)
  _mm512_stream_si512(static_cast<__m512i*>(to), bit_cast<__m512i>(raw));
#elif defined(__AVX2__)
  _mm256_stream_si256(static_cast<__m256i*>(to), bit_cast<__m256i>(raw));
#elif defined(__SSE2__)
  _mm_stream_si128(static_cast<__m128i*>(to), bit_cast<__m128i>(raw));
#else
  memcpy(to, &raw, sizeof(raw));
#endif
}

PDS_INLINE void finish_streaming() {
#if defined(__SSE2__)
  _mm_sfence();
#endif
}

// Converts 16-bit lanes to float. The first argument only selects the format.
PDS_INLINE Vec<float> widen_lanes(BFloat16, Halves raw) {
#if defined(__AVX512F__)
  const auto extended = _mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(raw));
#elif defined(__AVX2__)
  const auto extended = _mm256_cvtepu16_epi32(bit_cast<__m128i>(raw));
#elif defined(PDS_NEON)
  const auto extended = vmovl_u16(raw);
#else
  const auto extended = __builtin_convertvector(raw, Bits<float>);
#endif
  return bit_cast<Vec<float>>(bit_cast<Bits<float>>(extended) << 16);
}

PDS_INLINE Vec<float> widen_lanes(Float16, Halves raw) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(raw));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(raw));
#elif defined(PDS_NEON)
  return vcvt_f32_f16(vreinterpret_f16_u16(raw));
#else
  Vec<float> v;
  for (int i = 0; i < kLanes<float>; ++i) v[i] = widen(Float16{raw[i]});
  return v;
#endif
}

// Rounds float lanes to 16 bits, to nearest with ties to even.
PDS_INLINE Halves narrow_lanes(BFloat16, Vec<float> v) {
  const auto bits = bit_cast<Bits<float>>(v);
  const Bits<float> rounded = v == v ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fc0;
#if defined(__AVX512F__)
  return bit_cast<Halves>(_mm512_maskz_cvtepi32_epi16(0xffff, bit_cast<__m512i>(rounded)));
#elif defined(__AVX2__)
  const auto both = bit_cast<__m256i>(rounded);
  return bit_cast<Halves>(
      _mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(rounded, Halves);
#endif
}

PDS_INLINE Halves narrow_lanes(Float16, Vec<float> v) {
#if defined(__AVX512F__)
  return bit_cast<Halves>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Halves>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(PDS_NEON)
  return vreinterpret_u16_f16(vcvt_f16_f32(v));
#else
  Halves raw;
  for (int i = 0; i < kLanes<float>; ++i) raw[i] = narrow<Float16>(v[i]).bits;
  return raw;
#endif
}

// Loads and widens, from any alignment. Lanes past `count` are zero, and are not read.
template <typename T, typename Count = Whole>
PDS_INLINE Vec<ComputeType<T>> load(const T* from, Count count = {}) {
  if constexpr (sizeof(T) == 2) {
    return widen_lanes(T{}, load_raw<Halves>(from, count));
  } else {
    return load_raw<Vec<T>>(from, count);
  }
}

// Rounds to T and stores, at any alignment. Lanes past `count` are not written.
template <typename T, typename Count = Whole>
PDS_INLINE void store(T* to, Vec<ComputeType<T>> v, Count count = {}) {
  if constexpr (sizeof(T) == 2) {
    store_raw(to, narrow_lanes(T{}, v), count);
  } else {
    store_raw(to, v, count);
  }
}

// A loop keeps this many independent accumulators, called chains, to hide the latency of adding.
constexpr int kChains = 4;

// Calls body(index, count, chain) for each vector of an array of `size` values of type A.
// Neighbouring vectors get different chains, for sums that need not wait for each other.
template <typename A, typename Body>
PDS_INLINE void for_each_vector(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kChains * kLanes<A> <= size; i += kChains * kLanes<A>) {
#pragma GCC unroll 4
    for (int chain = 0; chain < kChains; ++chain) body(i + chain * kLanes<A>, Whole{}, chain);
  }
  for (; i + kLanes<A> <= size; i += kLanes<A>) body(i, Whole{}, 0);
  if (i < size) body(i, static_cast<int>(size - i), 1);
}

// While this lives, results below the smallest normal number are zero. On x86 each would
// otherwise cost over a hundred cycles, and confident logits give rows full of them. ARM computes
// them at full speed, so nothing changes there.
class FlushSubnormals {
#if defined(__SSE2__)
 public:
  PDS_INLINE FlushSubnormals() { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
  PDS_INLINE ~FlushSubnormals() { _mm_setcsr(previous_); }

 private:
  const unsigned previous_ = _mm_getcsr();
#endif
};

}  // namespace pydevsync::cpu::PDS_ISA
