// exp and tanh on vectors.
#pragma once

#include "cpu/simd.h"

namespace pydevsync::cpu::PDS_ISA {

constexpr double kLog2E = 1.4426950408889634074;

// The coefficient of f^power in the series of 2^f.
constexpr double exp2_term(int power) {
  return power ? exp2_term(power - 1) / kLog2E / power : 1.0;
}

// (2^f - 1) / f for |f| <= 1/2, to the precision of A.
template <typename A, int kPower = 1>
PDS_INLINE Vec<A> exp2_series(Vec<A> f) {
  constexpr A kTerm = static_cast<A>(exp2_term(kPower));
  if constexpr (kPower == (sizeof(A) == 8 ? 13 : 7)) {
    return splat(kTerm);
  } else {
    return multiply_add(exp2_series<A, kPower + 1>(f), f, splat(kTerm));
  }
}

// c[0] + c[1] f + c[2] f^2 + ...
template <size_t kTerms>
PDS_INLINE Vec<float> polynomial(const float (&c)[kTerms], Vec<float> f) {
  Vec<float> p = splat(c[kTerms - 1]);
#pragma GCC unroll 8
  for (size_t i = kTerms - 1; i > 0; --i) p = multiply_add(p, f, splat(c[i - 1]));
  return p;
}

// 2^f for |f| <= 1/2; exactly 1 at 0. In float a minimax fit, with relative error 9.2e-8.
template <typename A>
PDS_INLINE Vec<A> exp2_fraction(Vec<A> f) {
  if constexpr (sizeof(A) == 8) {
    return multiply_add(exp2_series<A>(f), f, splat(1.0));
  } else {
    return polynomial(
        {1.0f, 0.693146978f, 0.240222421f, 0.0555073374f, 0.00967151269f, 0.00132647272f}, f);
  }
}

// 2^y = power * 2^fraction
template <typename A>
struct Exp2Parts {
  Vec<A> power;
  Vec<A> fraction;
};

// For y <= 0. `power` is 0 below the normal range, and `fraction` carries a NaN.
template <typename A>
PDS_INLINE Exp2Parts<A> split_exp2(Vec<A> y) {
  constexpr int kDigits = sizeof(A) == 8 ? 52 : 23, kBias = sizeof(A) == 8 ? 1023 : 127;
  // Adding this rounds y to an integer and leaves its biased value in the lowest bits.
  constexpr A kRounder = static_cast<A>((uint64_t{3} << (kDigits - 1)) + kBias);
  y = max_of(y, splat<A>(-kBias));
  const Vec<A> rounded = y + kRounder;
  return {bit_cast<Vec<A>>(bit_cast<Bits<A>>(rounded) << kDigits), y - (rounded - kRounder)};
}

#if defined(__AVX512F__)
// 2^y, from the coefficients of 2^f for 0 <= f < 1. The last instruction takes y's floor itself.
template <size_t kTerms>
PDS_INLINE Vec<float> exp2_by_floor(const float (&c)[kTerms], Vec<float> y) {
  const Vec<float> fraction = _mm512_reduce_ps(y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xffff, polynomial(c, fraction), y);
}
#endif

// e^x for x <= 0, within (2 + 1.5 |x|) units in the last place. 1 for 0; 0 for -inf; NaN for NaN.
template <typename A>
PDS_INLINE Vec<A> exp_nonpositive(Vec<A> x) {
  const Vec<A> y = x * static_cast<A>(kLog2E);
#if defined(__AVX512F__)
  if constexpr (sizeof(A) == 4) {
    // A minimax fit, with relative error 8.3e-8.
    return exp2_by_floor(
        {1.0f, 0.693151295f, 0.240164444f, 0.0557999127f, 0.00901703071f, 0.00186713005f}, y);
  }
#endif
  const Exp2Parts<A> parts = split_exp2<A>(y);
  return parts.power * exp2_fraction<A>(parts.fraction);
}

// factor * e^x for x <= 0, with relative error 7.5e-5. That is a fiftieth of bfloat16's rounding,
// and too much for a result from which something is then subtracted.
class CoarseExp {
 public:
  PDS_INLINE explicit CoarseExp(float factor) {
#if defined(__AVX512F__)
    constexpr float kFit[] = {0.999925196f, 0.695833564f, 0.226067156f, 0.0780245215f};
#else
    constexpr float kFit[] = {0.999928057f, 0.693260968f, 0.242611125f, 0.0551716685f};
#endif
    for (int i = 0; i < 4; ++i) terms_[i] = kFit[i] * factor;
  }

  // Whether the polynomial neither overflows nor loses a term to underflow.
  static PDS_INLINE bool takes(float factor) {
    return __builtin_fabsf(factor) > 1e-30f && __builtin_fabsf(factor) < 1e30f;
  }

  PDS_INLINE Vec<float> operator()(Vec<float> x) const {
    const Vec<float> y = x * static_cast<float>(kLog2E);
#if defined(__AVX512F__)
    return exp2_by_floor(terms_, y);
#else
    const Exp2Parts<float> parts = split_exp2<float>(y);
    return parts.power * polynomial(terms_, parts.fraction);
#endif
  }

 private:
  float terms_[4];
};

// Within 4 units in the last place for every x: it goes through e^x - 1, which keeps its digits
// near 0.
template <typename A>
PDS_INLINE Vec<A> tanh_of(Vec<A> x) {
  const auto bits = bit_cast<Bits<A>>(x);
  const Bits<A> sign = bits & bit_cast<Bits<A>>(splat<A>(-0.0));
  const auto [power, f] =
      split_exp2<A>(bit_cast<Vec<A>>(bits ^ sign) * static_cast<A>(-2 * kLog2E));
  const Vec<A> less_one = multiply_add(power, exp2_series<A>(f) * f, power - 1);
  return bit_cast<Vec<A>>(bit_cast<Bits<A>>(-less_one / (less_one + 2)) ^ sign);
}

}  // namespace pydevsync::cpu::PDS_ISA
