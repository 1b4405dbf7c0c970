// Defines what the token statistics and the divergences share, on the CPU and on a GPU.
//
// As in common/loss.h, everything is held relative to the row's maximum, and the maximum's own
// exponential is never added to the others. The scale is applied only after the maximum has been
// subtracted, so it cannot round two different logits to one value.
#pragma once

#include "common/loss.h"

namespace pydevsync {

// This far below the maximum, an exponential is zero even in double. A difference that is limited
// to it can be multiplied by that zero without making a NaN.
template <typename A>
constexpr A kDeepest = 10000;

// Describes whole rows of logits with a label each. A divergence's label only says whether the row
// counts.
struct TokenProblem {
  LossProblem student;  // its scale and cap include the temperature
  View teacher;
  double teacher_scale;
  double teacher_softcap;
  double beta;
  bool all_statistics;  // if not, mean_logit and log_sum_squares may be left out
  void* stats;          // TokenRow[rows] or DivergenceRow[rows]
  // The rest is for the gradient. `out` may be the logits, and may have 16 bits if they have 32.
  View out;
  const void* factor;   // the gradients of each row's results, in the compute type
  int64_t factor_step;  // 0 if one serves all rows
};

// Expresses the scale and the soft cap as z = gain r. The unscaled value r is tanh(slope x) under a
// cap. Without one it is slope x, where the slope is 1, -1 or 0. The gain is always positive.
template <typename A>
struct Scaling {
  A slope;
  A gain;
  bool is_capped;

  Scaling() = default;
  PDS_INLINE Scaling(double scale, double softcap) : is_capped(softcap != 0) {
    if (is_capped) {
      slope = static_cast<A>(scale / softcap);
      gain = static_cast<A>(softcap);
    } else {
      slope = static_cast<A>((scale > 0) - (scale < 0));  // the sign of the scale
      gain = static_cast<A>(scale == 0 ? 1 : scale * slope);
    }
  }

  // Returns whether the unscaled values are the logits themselves.
  PDS_INLINE bool is_identity() const { return !is_capped && slope == 1; }

  // Returns dz / dx at an unscaled value, which may be a vector.
  template <typename V>
  PDS_INLINE V derivative(V r) const {
    if (is_capped) return (1 - r * r) * (gain * slope);
    return gain * slope - V{};
  }
};

// Raises a maximum of -inf to the lowest finite value, so that subtracting it makes no NaN.
template <typename A>
PDS_INLINE A pivot_of(A max) {
  return greater(max, -kLargest<A>);
}

// Limits a difference from the maximum, which may be a vector. A NaN stays.
template <typename A, typename V>
PDS_INLINE V clamp_depth(V below) {
  const V deepest = -kDeepest<A> - V{};
  return below < deepest ? deepest : below;
}

// Returns log(1 + rest), or NaN for a row that holds NaN or +inf, or nothing but -inf.
PDS_INLINE double log_sum_of(double max, double rest) { return log1p(rest) + (max - max); }

}  // namespace pydevsync
