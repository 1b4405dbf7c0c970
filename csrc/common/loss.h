// The mathematics of one row of cross-entropy, shared by the CPU and CUDA kernels.
//
// With z the logits after scale and soft cap, and q[c] the mass that the target puts on class c
// (label, smoothing, soft target and class weight all fold into q):
//
//   loss  = sum q[c] (lse - z[c]) + z_loss lse^2  =  mass log(sum) + spread + z_loss lse^2
//   dz[c] = gain exp(z[c] - max) - q[c],             gain = (mass + 2 z_loss lse) / sum
//
// Everything is held relative to the row's maximum, and that is subtracted before anything is
// multiplied. So a row of 1e8, or of the lowest float, loses no digits.
// pydevsync/_backends/reference.py states the same in torch.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/views.h"

namespace pydevsync {

template <typename A>
constexpr A kLargest = static_cast<A>(sizeof(A) == 8 ? DBL_MAX : FLT_MAX);

PDS_INLINE float exp_of(float x) { return expf(x); }
PDS_INLINE double exp_of(double x) { return exp(x); }
PDS_INLINE float log_of(float x) { return logf(x); }
PDS_INLINE double log_of(double x) { return log(x); }

// What some of a row's classes add to its loss. Threads, blocks and vocabulary shards all
// combine their parts with `merge`.
template <typename A>
struct RowStats {
  A max;     // at least the lowest finite value, so that a stretch of -inf makes no NaN
  A sum;     // of exp(z - max); NaN if any z is NaN or +inf
  A spread;  // sum of q (max - z)
  A mass;    // sum of q

  static PDS_INLINE RowStats empty() { return {-kLargest<A>, 0, 0, 0}; }

  PDS_INLINE void raise_max(A candidate) {
    if (!(candidate > max)) return;
    const A gap = lesser(candidate - max, kLargest<A>);
    sum *= exp_of(-gap);
    spread += mass * gap;
    max = candidate;
  }

  PDS_INLINE void add_mass(A q, A z) {
    spread += q * (max - z);
    mass += q;
  }

  PDS_INLINE void merge(RowStats other) {
    raise_max(other.max);
    other.raise_max(max);
    sum += other.sum;
    spread += other.spread;
    mass += other.mass;
  }
};

// All that the backward pass keeps of a row.
template <typename A>
struct SavedRow {
  A max;
  A gain;
};

// Logits, or a slice of their classes, with their target. Class weights are of the wide type.
struct LossProblem {
  Rows rows;
  int64_t classes;        // in this slice
  int64_t first_class;    // of this slice, in the whole vocabulary
  int64_t total_classes;  // of the whole vocabulary
  View logits;
  View soft;              // soft targets, or
  const int64_t* labels;  // [rows], not yet checked: any value may stand here
  const void* weight;     // [classes] or null
  int64_t ignore_index;
  double smoothing;
  double scale;
  double softcap;  // 0 for none

  PDS_INLINE bool ignores(int64_t row) const { return labels && labels[row] == ignore_index; }
  PDS_INLINE bool transforms() const { return scale != 1 || softcap != 0; }
  // Whether classes other than the label have mass.
  PDS_INLINE bool dense() const { return soft.data || smoothing != 0; }

  // Where the row's label lies in the classes [begin, end) of this slice, or -1.
  PDS_INLINE int64_t label_in(int64_t row, int64_t begin, int64_t end) const {
    if (!labels) return -1;
    const int64_t label = labels[row];
    return label >= first_class + begin && label < first_class + end ? label - first_class : -1;
  }

  template <typename A>
  PDS_INLINE A weight_of(int64_t index) const {
    return weight ? static_cast<const A*>(weight)[index] : A{1};
  }
};

// The options of a LossProblem in the type of the arithmetic.
template <typename A>
struct LossFactors {
  A keep;     // 1 - smoothing
  A floor;    // the mass that smoothing gives each class
  A scale;    // z = scale x, or
  A softcap;  // z = softcap tanh(slope x)
  A slope;

  LossFactors() = default;
  PDS_INLINE explicit LossFactors(const LossProblem& p)
      : keep(static_cast<A>(1 - p.smoothing)),
        floor(static_cast<A>(p.smoothing / static_cast<double>(p.total_classes))),
        scale(static_cast<A>(p.scale)),
        softcap(static_cast<A>(p.softcap)),
        slope(static_cast<A>(p.softcap != 0 ? p.scale / p.softcap : 0)) {}
};

// Arrays are of the wide type.
struct GradientProblem {
  LossProblem loss;
  View out;               // may be the logits themselves
  const void* saved;      // SavedRow[rows]
  const void* upstream;   // the gradient of each row's loss, `upstream_step` apart
  int64_t upstream_step;  // 0 when the loss was reduced
  const void* divisor;    // of the mean, or null

  template <typename A>
  PDS_INLINE A upstream_of(int64_t row) const {
    const A value = static_cast<const A*>(upstream)[row * upstream_step];
    return divisor ? value / *static_cast<const A*>(divisor) : value;
  }
};

enum class Reduction : int { kNone = 0, kMean = 1, kSum = 2 };

// From the statistics of whole rows to the loss. Arrays are of the wide type `dtype`.
struct FinishProblem {
  DType dtype;
  int64_t rows;
  int64_t parts;
  const void* stats;      // RowStats[parts][rows]
  const int64_t* labels;  // null for soft targets
  const void* weight;     // [classes] or null
  int64_t classes;
  int64_t ignore_index;
  double z_loss;
  Reduction reduction;
  void* loss;     // [rows] for kNone, else one value
  void* divisor;  // one value
  void* saved;    // SavedRow[rows]
};

// Sums over rows. They are double so that millions of rows lose no digits.
struct Totals {
  double loss;
  double divisor;

  PDS_INLINE void merge(Totals other) {
    loss += other.loss;
    divisor += other.divisor;
  }
};

template <typename A>
PDS_INLINE RowStats<A> merge_parts(const void* stats, int64_t parts, int64_t rows, int64_t row) {
  const auto* all = static_cast<const RowStats<A>*>(stats);
  RowStats<A> merged = all[row];
  for (int64_t part = 1; part < parts; ++part) merged.merge(all[part * rows + row]);
  return merged;
}

// A label out of range is never an address; it makes the row's loss and gradient NaN.
template <typename A>
PDS_INLINE Totals finish_row(const FinishProblem& p, int64_t row) {
  const int64_t label = p.labels ? p.labels[row] : 0;
  SavedRow<A> saved{0, 0};
  A loss = 0, share = 0;
  if (!p.labels || label != p.ignore_index) {
    const RowStats<A> stats = merge_parts<A>(p.stats, p.parts, p.rows, row);
    const A log_sum = log_of(stats.sum);
    A mass = stats.mass;
    loss = mass * log_sum + stats.spread;
    if (p.z_loss != 0) {
      const A lse = stats.max + log_sum, z_loss = static_cast<A>(p.z_loss);
      loss += z_loss * lse * lse;
      mass += 2 * z_loss * lse;
    }
    saved = {stats.max, mass / stats.sum};
    share = 1;
    if (label < 0 || label >= p.classes) {
      loss = saved.gain = static_cast<A>(NAN);
    } else if (p.labels && p.weight) {
      share = static_cast<const A*>(p.weight)[label];
    }
  }
  static_cast<SavedRow<A>*>(p.saved)[row] = saved;
  if (p.reduction == Reduction::kNone) static_cast<A*>(p.loss)[row] = loss;
  return {loss, share};
}

template <typename A>
PDS_INLINE void store_totals(const FinishProblem& p, Totals totals) {
  *static_cast<A*>(p.divisor) = static_cast<A>(totals.divisor);
  if (p.reduction == Reduction::kNone) return;
  const bool mean = p.reduction == Reduction::kMean;
  *static_cast<A*>(p.loss) = static_cast<A>(mean ? totals.loss / totals.divisor : totals.loss);
}

}  // namespace pydevsync
