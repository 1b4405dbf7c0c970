// Applies the formulas of common/loss.h to vectors, for both layouts of the CPU loss.
#pragma once

#include "common/loss.h"
#include "cpu/lines.h"
#include "cpu/simd_math.h"

namespace pydevsync::cpu::PDS_ISA {

// Holds logits after the scale and the soft cap.
template <typename A>
struct Transformed {
  Vec<A> z;
  Vec<A> slope;  // dz / dx
};

template <typename A>
PDS_INLINE Transformed<A> transform(const LossFactors<A>& factors, Vec<A> x) {
  if (factors.softcap == 0) return {x * factors.scale, splat(factors.scale)};
  const Vec<A> tanh = tanh_of<A>(x * factors.slope);
  return {tanh * factors.softcap, (1 - tanh * tanh) * factors.scale};
}

// Applies the scale and the soft cap in place, to `size` values rounded up to whole vectors.
template <typename A>
PDS_INLINE void transform_line(const LossFactors<A>& factors, int64_t size, A* line) {
  for (int64_t i = 0; i < size; i += kLanes<A>) {
    store(line + i, transform(factors, load(line + i)).z);
  }
}

// Holds a SavedRow in each lane, with the factor of its gradient.
template <typename A>
struct SavedLanes {
  Vec<A> max;
  Vec<A> gain;
  Vec<A> correction;
  Vec<A> factor;
};

template <typename A>
PDS_INLINE SavedLanes<A> in_all_lanes(SavedRow<A> saved, A factor) {
  return {splat(saved.max), splat(saved.gain), splat(saved.correction), splat(factor)};
}

// Returns the gradient of logits `x` on which the target puts the masses `q`. The subtraction comes
// before any rounding to 16 bits, which matters as a probability nears 1.
template <typename A>
PDS_INLINE Vec<A> gradient_of(const LossFactors<A>& factors, const SavedLanes<A>& saved, Vec<A> x,
                              Vec<A> q) {
  const auto [z, slope] = transform(factors, x);
  const Vec<A> e = exp_nonpositive<A>(z - saved.max);
  return multiply_add(saved.correction, e, multiply_add(saved.gain, e, -q)) * slope * saved.factor;
}

// The kernels treat every class alike, and put the label's entry right with these two. They use
// the vector formulas so that z has the same bits as it had when the maximum was taken.

template <typename A>
PDS_INLINE void add_label(const LossProblem& p, const LossFactors<A>& factors, int64_t label, A x,
                          RowStats<A>& stats) {
  stats.add_mass(factors.keep * p.weight_of<A>(label), transform(factors, splat(x)).z[0]);
}

template <typename A>
PDS_INLINE A label_gradient(const LossProblem& p, const LossFactors<A>& factors, int64_t label, A x,
                            const SavedLanes<A>& saved) {
  const A q = (factors.keep + factors.floor) * p.weight_of<A>(label);
  return gradient_of(factors, saved, splat(x), splat(q))[0];
}

}  // namespace pydevsync::cpu::PDS_ISA
