// Applies the formulas of common/loss.h to the elements that one thread holds.
#pragma once

#include "common/loss.h"
#include "cuda/block.h"

namespace pydevsync::cuda {

// Each loss kernel is compiled for each of these, so that the usual ones take no branch for an
// element. The first two need the same mass on every class but the label, and allow a scale.
enum class Variant { kUncapped, kCapped, kGeneral };

// The fast tanh of 16-bit logits errs by 3e-7, and the cap multiplies that.
constexpr double kLargestFastCap = 128;

// Returns the fastest variant that serves a problem.
inline Variant variant_of(const LossProblem& p) {
  if (!p.has_even_mass()) return Variant::kGeneral;
  if (p.softcap == 0) return Variant::kUncapped;
  const int bytes = size_of(p.logits.dtype);
  const bool capped = bytes == 4 || (bytes == 2 && p.softcap <= kLargestFastCap);
  return capped ? Variant::kCapped : Variant::kGeneral;
}

template <Variant kVariant>
using VariantConstant = std::integral_constant<Variant, kVariant>;

// Calls `body` with the VariantConstant for a problem whose logits are of type T.
template <typename T, typename Body>
void with_variant(const LossProblem& p, Body body) {
  const Variant variant = variant_of(p);
  if (variant == Variant::kUncapped) return body(VariantConstant<Variant::kUncapped>{});
  if constexpr (sizeof(T) < 8) {
    if (variant == Variant::kCapped) return body(VariantConstant<Variant::kCapped>{});
  }
  body(VariantConstant<Variant::kGeneral>{});
}

// This many blocks must fit on a multiprocessor together. Three keep 48 KiB of loads in flight
// there, and leave registers enough that nothing spills.
template <typename T, Variant kVariant>
constexpr int kResidentBlocks = kVariant == Variant::kGeneral || sizeof(T) == 8 ? 2 : 3;

constexpr float kLog2E = 1.4426950408889634f;

// Returns e^x for x <= 0, in float within (2 + 1.5 |x|) units in the last place.
PDS_DEVICE float exp_nonpositive(float x) { return fast_exp2(x * kLog2E); }
PDS_DEVICE double exp_nonpositive(double x) { return exp(x); }
PDS_DEVICE float tanh_of(float x) { return tanhf(x); }
PDS_DEVICE double tanh_of(double x) { return tanh(x); }

// Returns tanh(slope x) from one exponential and one reciprocal. tanhf takes three times the
// instructions, and the hardware's own tanh is too coarse: under a cap of 30 it moves a probability
// by 1.5%.
PDS_DEVICE float fast_tanh(float x, float slope) {
  const float exponent = x * (2 * kLog2E * slope);
  const float magnitude = fmaf(2, fast_reciprocal(1 + fast_exp2(-fabsf(exponent))), -1);
  return copysignf(magnitude, exponent);
}

// Holds a logit after the scale and the soft cap.
template <typename A>
struct Transformed {
  A z;
  A slope;  // of the cap; dz / dx is this times the scale
};

// Applies the loss's options to the classes of one row from `begin` on. An index counts from there.
template <typename T, Variant kVariant>
struct Elements {
  using A = ComputeType<T>;
  static constexpr bool kGeneral = kVariant == Variant::kGeneral;

  const LossProblem& p;
  const LossFactors<A>& factors;
  int64_t begin;
  int64_t soft_offset;

  PDS_DEVICE Elements(const LossProblem& p, const LossFactors<A>& factors, int64_t row,
                      int64_t begin)
      : p(p),
        factors(factors),
        begin(begin),
        soft_offset(kGeneral && p.soft.data ? offset_of(p.rows, p.soft, row) : 0) {}

  // Applies the scale and the soft cap. Both passes must get the same bits for z, or the maximum's
  // exponential would not be 1.
  PDS_DEVICE Transformed<A> transform(T logit) const {
    const A x = widen(logit);
    if (kVariant == Variant::kUncapped || (kGeneral && factors.softcap == 0)) {
      return {rounded_product(x, factors.scale), 1};
    }
    A tanh;
    if constexpr (kVariant == Variant::kCapped && sizeof(T) == 2) {
      tanh = fast_tanh(x, factors.slope);
    } else {
      tanh = tanh_of(x * factors.slope);
    }
    return {rounded_product(tanh, factors.softcap), 1 - tanh * tanh};
  }

  // Returns the mass on a class, leaving out a label's own.
  PDS_DEVICE A mass(int index) const {
    if (!kGeneral || !p.has_dense_target()) return factors.floor;
    const A soft = p.soft.data ? soft_target(soft_offset + (begin + index) * p.soft.step) : 0;
    return (factors.keep * soft + factors.floor) * p.weight_of<A>(begin + index);
  }

  // Loads one soft target, whose dtype may differ from that of the logits.
  PDS_DEVICE A soft_target(int64_t offset) const {
    const void* data = p.soft.data;
    const DType dtype = p.soft.dtype;
    if (dtype == DType::kBFloat16) return widen(load(static_cast<const BFloat16*>(data) + offset));
    if (dtype == DType::kFloat16) return widen(load(static_cast<const Float16*>(data) + offset));
    if (dtype == DType::kFloat32) return load(static_cast<const float*>(data) + offset);
    return load(static_cast<const A*>(data) + offset);  // float64 comes only with such logits
  }

  // Adds the classes first, first + step, ... Each meets the maximum so far, and the lower of the
  // two goes to the rest. The earlier sums move to the new maximum once for them all.
  template <int kCount>
  PDS_DEVICE void add(RowStats<A>& stats, const T (&logits)[kCount], int first, int step) const {
    const A earlier_pivot = stats.pivot();
    A z[kCount];
    A lower[kCount];
    A sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      z[i] = transform(logits[i]).z;
      lower[i] = z[i] > stats.max ? stats.max : z[i];
      stats.max = fmax(stats.max, z[i]);
    }
    const A pivot = stats.pivot();
    const A fall = greater(earlier_pivot - pivot, -kLargest<A>);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += exp_nonpositive(lower[i] - pivot);
    stats.rest = stats.rest * exp_nonpositive(fall) + sum;
    if (!p.has_dense_target()) return;
    RowStats<A> target{pivot, 0, 0, 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i) target.add_mass(mass(first + i * step), z[i]);
    stats.spread += target.spread - stats.mass * fall;
    stats.mass += target.mass;
  }

  // Adds the label's own mass. `stats` must already hold the label's class, so that the term is not
  // negative.
  PDS_DEVICE void add_label(RowStats<A>& stats, int64_t label, T logit) const {
    stats.add_mass(factors.keep * p.weight_of<A>(label), transform(logit).z);
  }
};

// Computes the gradient of a row's elements. `of` treats the label as any other class.
template <typename T, Variant kVariant>
struct RowGradient {
  using A = ComputeType<T>;

  const Elements<T, kVariant>& elements;
  SavedRow<A> saved;
  A factor;

  PDS_DEVICE RowGradient(const Elements<T, kVariant>& elements, SavedRow<A> saved, A factor)
      : elements(elements), saved(saved), factor(factor * elements.factors.scale) {}

  // Returns the gradient of a class on which the target puts the mass `q`. The subtraction comes
  // before any rounding to 16 bits, which matters as a probability nears 1.
  PDS_DEVICE T with_mass(T logit, A q) const {
    const Transformed<A> at = elements.transform(logit);
    const A e = exp_nonpositive(at.z - saved.max);
    return narrow<T>(fma(saved.correction, e, fma(saved.gain, e, -q)) * (at.slope * factor));
  }

  PDS_DEVICE T of(T logit, int index) const {
    if constexpr (kVariant == Variant::kGeneral) {
      return with_mass(logit, elements.mass(index));
    } else {
      const Transformed<A> at = elements.transform(logit);
      const A gain = (saved.gain + saved.correction) * factor;
      const A floor = elements.factors.floor * factor;
      return narrow<T>((gain * exp_nonpositive(at.z - saved.max) - floor) * at.slope);
    }
  }

  PDS_DEVICE Pack<T> of_pack(Pack<T> pack, int first) const {
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) pack.at[i] = of(pack.at[i], first + i);
    return pack;
  }

  PDS_DEVICE T of_label(T logit, int64_t label) const {
    const LossFactors<A>& factors = elements.factors;
    const A weight = elements.p.template weight_of<A>(label);
    return with_mass(logit, rounded_product(factors.keep + factors.floor, weight));
  }
};

}  // namespace pydevsync::cuda
