// Computes exp, log and tanh on vectors.
#pragma once

#include "cpu/simd.h"

namespace pydevsync::cpu::PDS_ISA {

constexpr double kLog2E = 1.4426950408889634074;

// Returns the coefficient of f^power in the series of 2^f.
constexpr double exp2_term(int power) {
  return power ? exp2_term(power - 1) / kLog2E / power : 1.0;
}

// Returns (2^f - 1) / f for |f| <= 1/2, to the precision of A.
template <typename A, int kPower = 1>
PDS_INLINE Vec<A> exp2_series(Vec<A> f) {
  constexpr A kTerm = static_cast<A>(exp2_term(kPower));
  if constexpr (kPower == (sizeof(A) == 8 ? 13 : 7)) {
    return splat(kTerm);
  } else {
    return multiply_add(exp2_series<A, kPower + 1>(f), f, splat(kTerm));
  }
}

// Returns c[0] + c[1] f + c[2] f^2 + ...
template <size_t kTerms>
PDS_INLINE Vec<float> polynomial(const float (&c)[kTerms], Vec<float> f) {
  Vec<float> p = splat(c[kTerms - 1]);
#pragma GCC unroll 8
  for (size_t i = kTerms - 1; i > 0; --i) p = multiply_add(p, f, splat(c[i - 1]));
  return p;
}

// Minimax fits of 2^f. The fine one is exactly 1 at 0, and errs by 9e-8. The coarse one errs by
// 7.5e-5: a fiftieth of bfloat16's rounding, but too much if anything is subtracted afterwards.
#if defined(__AVX512F__)
// For 0 <= f < 1.
constexpr float kFineFit[] = {1.0f,          0.693151295f,   0.240164444f,
                              0.0557999127f, 0.00901703071f, 0.00186713005f};
constexpr float kCoarseFit[] = {0.999925196f, 0.695833564f, 0.226067156f, 0.0780245215f};
#else
// For |f| <= 1/2.
constexpr float kFineFit[] = {1.0f,          0.693146978f,   0.240222421f,
                              0.0555073374f, 0.00967151269f, 0.00132647272f};
constexpr float kCoarseFit[] = {0.999928057f, 0.693260968f, 0.242611125f, 0.0551716685f};
#endif

// Holds 2^y as power * 2^fraction.
template <typename A>
struct Exp2Parts {
  Vec<A> power;
  Vec<A> fraction;
};

template <typename A>
constexpr int kDigits = sizeof(A) == 8 ? 52 : 23;
template <typename A>
constexpr int kBias = sizeof(A) == 8 ? 1023 : 127;
// Adding this rounds a number to an integer, and leaves its biased value in the lowest bits.
template <typename A>
constexpr A kRounder = static_cast<A>((uint64_t{3} << (kDigits<A> - 1)) + kBias<A>);

// Returns 2^n from n + kRounder.
template <typename A>
PDS_INLINE Vec<A> power_of(Vec<A> rounded) {
  return bit_cast<Vec<A>>(bit_cast<Bits<A>>(rounded) << kDigits<A>);
}

// Splits a 2^y that does not overflow. `power` is 0 below the normal range, and `fraction` carries
// a NaN.
template <typename A>
PDS_INLINE Exp2Parts<A> split_exp2(Vec<A> y) {
  y = at_least<A>(y, -kBias<A>);
  const Vec<A> rounded = y + kRounder<A>;
  return {power_of<A>(rounded), y - (rounded - kRounder<A>)};
}

// Returns 2^y by one of the fits, or by a multiple of it.
template <size_t kTerms>
PDS_INLINE Vec<float> exp2_by(const float (&fit)[kTerms], Vec<float> y) {
#if defined(__AVX512F__)
  // The last instruction takes y's floor itself.
  const Vec<float> fraction = _mm512_reduce_ps(y, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  return _mm512_maskz_scalef_ps(0xffff, polynomial(fit, fraction), y);
#else
  const auto [power, fraction] = split_exp2<float>(y);
  return power * polynomial(fit, fraction);
#endif
}

// Returns 2^y for y <= 0, within 3.5 units in the last place. 1 for 0; 0 for -inf; NaN for NaN.
template <typename A>
PDS_INLINE Vec<A> exp2_nonpositive(Vec<A> y) {
  if constexpr (sizeof(A) == 4) {
    return exp2_by(kFineFit, y);
  } else {
    const auto [power, fraction] = split_exp2<A>(y);
    return power * multiply_add(exp2_series<A>(fraction), fraction, splat<A>(1));
  }
}

// Returns e^x for x <= 0, within (3.5 + 1.5 |x|) units in the last place.
template <typename A>
PDS_INLINE Vec<A> exp_nonpositive(Vec<A> x) {
  return exp2_nonpositive<A>(x * static_cast<A>(kLog2E));
}

// Computes factor * e^(x - pivot) for the loops over a long row, whose speed is their count of
// instructions. An x may be a little above the pivot. Each result is within a few units in the last
// place.
template <typename A, bool kCoarse = false>
class ScaledExp {
 public:
  static PDS_INLINE bool supports(A, A) { return true; }
  PDS_INLINE ScaledExp(A pivot, A factor) : pivot_(pivot), factor_(factor) {}
  PDS_INLINE Vec<A> operator()(Vec<A> x) const { return exp_nonpositive<A>(x - pivot_) * factor_; }
  PDS_INLINE Vec<A> plus(Vec<A> x, Vec<A> addend) const { return (*this)(x) + addend; }

 private:
  A pivot_;
  A factor_;
};

#if defined(PDS_HAS_FMA)
// A fused multiply-add loses nothing in x log2(e) - shift, so the pivot is not subtracted first.
// The shift is an integer; what it misses of the pivot goes into the polynomial with the factor.
template <bool kCoarse>
class ScaledExp<float, kCoarse> {
 public:
  // Returns whether the shift is exact, and the polynomial neither overflows nor loses a term.
  static PDS_INLINE bool supports(float pivot, float factor) {
    const float size = __builtin_fabsf(factor);
    return __builtin_fabsf(pivot) < 1e5f && (size == 0 || size > 1e-30f) && size < 1e30f;
  }

  PDS_INLINE ScaledExp(float pivot, float factor) : shift_(__builtin_floorf(pivot * kSlope)) {
    const float missed = __builtin_fmaf(-pivot, kSlope, shift_);
    factor *= exp2_by(kFineFit, splat(missed))[0];
    for (int i = 0; i < kTerms; ++i) terms_[i] = factor * (kCoarse ? kCoarseFit : kFineFit)[i];
  }

#if defined(__AVX512F__)
  PDS_INLINE Vec<float> operator()(Vec<float> x) const {
    return exp2_by(terms_, multiply_add(x, splat(kSlope), splat(-shift_)));
  }

  PDS_INLINE Vec<float> plus(Vec<float> x, Vec<float> addend) const { return (*this)(x) + addend; }
#else
  PDS_INLINE Vec<float> operator()(Vec<float> x) const { return plus(x, Vec<float>{}); }

  PDS_INLINE Vec<float> plus(Vec<float> x, Vec<float> addend) const {
    const Vec<float> rounder = splat(kRounder<float> - shift_);
    x = at_least(x, (shift_ - kBias<float>) / kSlope);
    const Vec<float> rounded = multiply_add(x, splat(kSlope), rounder);
    const Vec<float> fraction = multiply_add(x, splat(kSlope), rounder - rounded);
    return multiply_add(power_of<float>(rounded), polynomial(terms_, fraction), addend);
  }
#endif

 private:
  static constexpr float kSlope = static_cast<float>(kLog2E);
  static constexpr int kTerms = (kCoarse ? sizeof(kCoarseFit) : sizeof(kFineFit)) / sizeof(float);
  float shift_;
  float terms_[kTerms];
};
#endif

// Returns atanh(s) / s for |s| < 0.172, from the square of s.
template <typename A, int kPower = 0>
PDS_INLINE Vec<A> atanh_series(Vec<A> square) {
  constexpr A kTerm = static_cast<A>(1.0 / (2 * kPower + 1));
  if constexpr (kPower == (sizeof(A) == 8 ? 10 : 4)) {
    return splat(kTerm);
  } else {
    return multiply_add(atanh_series<A, kPower + 1>(square), square, splat(kTerm));
  }
}

// Returns log(sum) for 0 <= sum = 1 + x <= 1, within 4 units in the last place. It takes its digits
// from x where that is small. Below the normal range it stays finite.
template <typename A>
PDS_INLINE Vec<A> log_of_sum(Vec<A> x, Vec<A> sum) {
  // sum = 2^exponent (1 + f), where 1 + f is within a factor of sqrt(2) of 1.
  const auto one = bit_cast<Bits<A>>(splat<A>(1));
  const auto biased = bit_cast<Bits<A>>(sum * static_cast<A>(1.4142135623730951)) >> kDigits<A>;
  const Vec<A> reduced = bit_cast<Vec<A>>(bit_cast<Bits<A>>(sum) + one - (biased << kDigits<A>));
  const auto unbiased_rounder = bit_cast<Bits<A>>(splat(kRounder<A> - kBias<A>));
  const Vec<A> exponent = bit_cast<Vec<A>>(unbiased_rounder + biased) - kRounder<A>;
  const Vec<A> f = exponent < 0 ? reduced - 1 : x;
  const Vec<A> s = f / (f + 2);
  return multiply_add(exponent, splat(static_cast<A>(1 / kLog2E)),
                      (s + s) * atanh_series<A>(s * s));
}

// Returns tanh(x) within 4 units in the last place for every x. It goes through e^x - 1, which
// keeps its digits near 0.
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
