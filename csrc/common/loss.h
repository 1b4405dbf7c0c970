// Defines the mathematics of one row of cross-entropy, for both the CPU and CUDA kernels.
//
// With z the logits after scale and soft cap, and q[c] the mass that the target puts on class c
// (label, smoothing, soft target and class weight all fold into q):
//
//   loss  = sum q[c] (lse - z[c]) + z_loss lse^2  =  mass log(1 + rest) + spread + z_loss lse^2
//   dz[c] = (mass + 2 z_loss lse) exp(z[c] - max) / (1 + rest) - q[c]
//
// Everything is held relative to the row's maximum, and that is subtracted before anything is
// multiplied. So a row of 1e8, or of the lowest float, loses no digits. The maximum's own
// exponential, which is 1, is never added to the others. So a confident row, whose others are
// below float's precision, keeps the digits of its loss and of its gradient.
// pydevsync/_backends/formulas.py states the same in torch.
#pragma once

#include <cfloat>
#include <cmath>

#include "common/views.h"

namespace pydevsync {

template <typename A>
constexpr A kLargest = static_cast<A>(sizeof(A) == 8 ? DBL_MAX : FLT_MAX);

PDS_INLINE float exp_of(float x) { return expf(x); }
PDS_INLINE double exp_of(double x) { return exp(x); }
PDS_INLINE float log1p_of(float x) { return log1pf(x); }
PDS_INLINE double log1p_of(double x) { return log1p(x); }

// Holds what some of a row's classes add to its loss. Threads, blocks and vocabulary shards all
// combine their parts with `merge`. STATS_WIDTH in pydevsync/_backends/interface.py is the number
// of fields.
template <typename A>
struct RowStats {
  A max;     // -inf until a class is above that
  A rest;    // sum of exp(z - pivot) over all classes but one that holds the maximum
  A spread;  // sum of q (pivot - z)
  A mass;    // sum of q

  static PDS_INLINE RowStats empty() { return {static_cast<A>(-INFINITY), 0, 0, 0}; }

  // Returns the maximum, raised to the lowest finite value so that a run of -inf makes no NaN.
  PDS_INLINE A pivot() const { return greater(max, -kLargest<A>); }

  PDS_INLINE void add_mass(A q, A z) {
    spread += q * (pivot() - z);
    mass += q;
  }

  PDS_INLINE void merge(RowStats other) {
    const RowStats lower = other.max > max ? *this : other;
    if (other.max > max) *this = other;
    rest += (1 + lower.rest) * exp_of(lower.max - pivot());
    spread += lower.spread + lower.mass * lesser(pivot() - lower.pivot(), kLargest<A>);
    mass += lower.mass;
  }

  // Returns lse - max, or NaN for a row that holds NaN or +inf, or nothing but -inf.
  PDS_INLINE A log_sum() const { return log1p_of(rest) + (max - max); }
};

// Holds all that the backward pass keeps of a row. With e = exp(z[c] - max),
//
//   dz[c] = (gain e - q[c]) + correction e
//
// Where the maximum has most of the probability, `gain` is the row's mass. The subtraction is then
// exact at a label that holds the maximum. SAVED_WIDTH in pydevsync/_backends/interface.py is
// the number of fields.
template <typename A>
struct SavedRow {
  A max;
  A gain;
  A correction;
};

// Returns what the backward pass needs of a whole row's statistics. A label out of range is never
// an address; it makes the row's loss and gradient NaN.
template <typename A>
PDS_INLINE SavedRow<A> saved_row(const RowStats<A>& stats, A log_sum, A z_loss, bool bad_label) {
  if (bad_label || log_sum != log_sum) return {stats.max, static_cast<A>(NAN), 0};
  const A from_z_loss = z_loss != 0 ? 2 * z_loss * (stats.max + log_sum) : 0;
  const A sum = 1 + stats.rest;
  if (stats.rest >= 1) return {stats.max, (stats.mass + from_z_loss) / sum, 0};
  return {stats.max, stats.mass, (from_z_loss - stats.mass * stats.rest) / sum};
}

// Describes logits, or a slice of their classes, with their target. Class weights are of the
// compute type.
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
  double z_loss;

  PDS_INLINE bool ignores(int64_t row) const { return labels && labels[row] == ignore_index; }
  PDS_INLINE bool transforms() const { return scale != 1 || softcap != 0; }
  // Returns whether classes other than the label have mass.
  PDS_INLINE bool has_dense_target() const { return soft.data || smoothing != 0; }

  // Returns whether every class but the label has the same mass.
  PDS_INLINE bool has_even_mass() const { return !soft.data && !(weight && smoothing != 0); }

  // Returns the SavedRow, for a kernel that has just taken the statistics of the whole row.
  template <typename A>
  PDS_INLINE SavedRow<A> saved_row_of(int64_t row, const RowStats<A>& stats) const {
    const bool bad_label = labels && label_in(row, 0, classes) < 0;
    return saved_row(stats, stats.log_sum(), static_cast<A>(z_loss), bad_label);
  }

  // Returns where the row's label lies in the classes [begin, end) of this slice, or -1.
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

// Holds the options of a LossProblem in the type of the arithmetic.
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

// Describes the backward pass of a LossProblem.
struct GradientProblem {
  LossProblem loss;
  View out;                 // may be the logits themselves
  const void* saved;        // SavedRow[rows]; null for a kernel that takes the statistics itself
  const void* grad_output;  // the gradient of each row's loss, `grad_output_step` apart
  DType grad_output_dtype;
  int64_t grad_output_step;  // 0 when the loss was reduced
  const void* divisor;       // of the mean, in the compute type; or null

  // Returns what the gradient of a row's loss is multiplied by.
  template <typename A>
  PDS_INLINE A factor_of(int64_t row) const {
    const A value = read_as<A>(grad_output, grad_output_dtype, row * grad_output_step);
    return divisor ? value / *static_cast<const A*>(divisor) : value;
  }
};

// Multiplies rows in place by one value of the compute type. If that is 1, nothing is touched.
// Zeros stay zeros, as those of an ignored row must even when the factor is not finite.
struct ScaleProblem {
  Rows rows;
  int64_t size;  // of a row
  View values;
  const void* factor;
};

enum class Reduction : int { kNone = 0, kMean = 1, kSum = 2 };

// Describes the step from the statistics of whole rows to the loss. Every array of floats but
// `loss` is of the compute type `dtype`.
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
  DType loss_dtype;
  void* loss;     // [rows] for kNone, else one value
  void* divisor;  // one value
  void* saved;    // SavedRow[rows]
};

// Holds sums over rows. They are double so that millions of rows lose no digits.
struct Totals {
  double loss;
  double divisor;

  PDS_INLINE void merge(Totals other) {
    loss += other.loss;
    divisor += other.divisor;
  }
};

// Returns one row's statistics, merged in order from RowStats[parts][rows].
template <typename A>
PDS_INLINE RowStats<A> merge_parts(const void* stats, int64_t parts, int64_t rows, int64_t row) {
  const auto* all = static_cast<const RowStats<A>*>(stats);
  RowStats<A> merged = all[row];
  for (int64_t part = 1; part < parts; ++part) merged.merge(all[part * rows + row]);
  return merged;
}

// Writes a row's SavedRow, and its loss if there is no reduction. Returns what the row adds to the
// totals. As in torch, a soft target with no classes counts as an ignored row does.
template <typename A>
PDS_INLINE Totals finish_row(const FinishProblem& p, int64_t row) {
  const int64_t label = p.labels ? p.labels[row] : 0;
  SavedRow<A> saved{0, 0, 0};
  A loss = 0;
  A row_weight = 0;
  if (p.labels ? label != p.ignore_index : p.classes > 0) {
    const RowStats<A> stats = merge_parts<A>(p.stats, p.parts, p.rows, row);
    const A log_sum = stats.log_sum();
    const A z_loss = static_cast<A>(p.z_loss);
    const bool bad_label = label < 0 || label >= p.classes;
    saved = saved_row(stats, log_sum, z_loss, bad_label);
    loss = bad_label ? static_cast<A>(NAN) : stats.mass * log_sum + stats.spread;
    if (z_loss != 0) loss += z_loss * (stats.max + log_sum) * (stats.max + log_sum);
    row_weight = p.labels && p.weight && !bad_label ? static_cast<const A*>(p.weight)[label] : 1;
  }
  static_cast<SavedRow<A>*>(p.saved)[row] = saved;
  if (p.reduction == Reduction::kNone) write_as(p.loss, p.loss_dtype, row, loss);
  return {loss, row_weight};
}

// Writes the mean's divisor, and the loss if it is reduced.
template <typename A>
PDS_INLINE void store_totals(const FinishProblem& p, Totals totals) {
  *static_cast<A*>(p.divisor) = static_cast<A>(totals.divisor);
  if (p.reduction == Reduction::kNone) return;
  const bool mean = p.reduction == Reduction::kMean;
  const A loss = static_cast<A>(mean ? totals.loss / totals.divisor : totals.loss);
  write_as(p.loss, p.loss_dtype, 0, loss);
}

}  // namespace pydevsync
