// Computes the statistics and the gradient of one row, with vectors along it.
//
// The statistics take a row in blocks that stay in L1, so memory is read once. The gradient is one
// pass that reads and writes.
#pragma once

#include "cpu/kernels.h"
#include "cpu/loss_math.h"
#include "cpu/runs.h"

namespace pydevsync::cpu::PDS_ISA {

constexpr int64_t kBlock = 1024;

template <typename A>
PDS_INLINE A sum_of_chains(const Vec<A> (&sum)[kChains]) {
  return sum_of_lanes<A>((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

template <typename A>
PDS_INLINE A max_of_chains(const Vec<A> (&max)[kChains]) {
  return max_of_lanes<A>(max_of(max_of(max[0], max[1]), max_of(max[2], max[3])));
}

// Returns the sum of term(index) over the vectors of a block.
template <typename A, typename Term>
PDS_INLINE A sum_over(int64_t size, Term term) {
  Vec<A> sum[kChains] = {};
  for_each_vector<A>(size, [&](int64_t i, auto count, int chain)
                               PDS_LAMBDA { sum[chain] += first_lanes(term(i), count, A{0}); });
  return sum_of_chains<A>(sum);
}

// Returns the sum of exp(z - max) over a block that holds `max`, leaving out one class that does.
template <typename T, typename A>
PDS_INLINE A rest_below(A max, const T* z, int64_t size, const Lookahead* ahead) {
  Vec<A> sum[kChains] = {};
  Vec<A> ties[kChains] = {};
  for_each_value(z, size, ahead, [&](Vec<A> values, auto count, int chain) PDS_LAMBDA {
    const Vec<A> below = first_lanes(values, count, RowStats<A>::empty().max) - max;
    sum[chain] = below == 0 ? sum[chain] : sum[chain] + exp_nonpositive<A>(below);
    ties[chain] = below == 0 ? ties[chain] + 1 : ties[chain];
  });
  return sum_of_chains<A>(sum) + (sum_of_chains<A>(ties) - 1);
}

// Returns the largest of `size` adjacent values, and skips any NaN.
template <typename T, typename A = ComputeType<T>>
PDS_INLINE A max_of_block(const T* z, int64_t size) {
  const A minus_infinity = RowStats<A>::empty().max;
  Vec<A> max[kChains] = {splat(minus_infinity), splat(minus_infinity), splat(minus_infinity),
                         splat(minus_infinity)};
  for_each_value(z, size, nullptr, [&](Vec<A> values, auto count, int chain) PDS_LAMBDA {
    max[chain] = max_of(max[chain], first_lanes(values, count, minus_infinity));
  });
  return max_of_chains<A>(max);
}

template <typename A>
struct MaxAndSum {
  A max;
  A sum;  // of exp(z - pivot), unless `max` is far above the pivot
};

// Returns a block's maximum and its sum of exponentials, from one pass. It has half the usual
// chains, since AVX2 has no registers for more.
template <typename T, typename A>
PDS_INLINE MaxAndSum<A> max_and_sum(A pivot, const T* z, int64_t size, Lookahead ahead) {
  const A minus_infinity = RowStats<A>::empty().max;
  const ScaledExp<A> exp(pivot, 1);
  Vec<A> max[] = {splat(minus_infinity), splat(minus_infinity)};
  Vec<A> sum[2] = {};
  for_each_value(z, size, &ahead, [&](Vec<A> values, auto count, int chain) PDS_LAMBDA {
    values = first_lanes(values, count, minus_infinity);
    max[chain % 2] = max_of(max[chain % 2], values);
    sum[chain % 2] = exp.plus(values, sum[chain % 2]);
  });
  return {max_of_lanes<A>(max_of(max[0], max[1])), sum_of_lanes<A>(sum[0] + sum[1])};
}

// Adds the exponentials of a contiguous block. Few blocks raise the maximum by much, so one pass
// sums them against the present one. Only a block with a class that stands out is summed again.
template <typename T, typename A>
PDS_INLINE void add_block(RowStats<A>& stats, const T* z, int64_t size, Lookahead ahead) {
  constexpr A kLargestRise = 4;
  const A minus_infinity = RowStats<A>::empty().max;
  A top;
  if (stats.max > minus_infinity && ScaledExp<A>::supports(stats.max, 1)) {
    const auto [max, sum] = max_and_sum(stats.max, z, size, ahead);
    if (max <= stats.max) {
      stats.rest += sum;
      return;
    }
    const A rest = max - stats.max < kLargestRise ? sum * exp_of(stats.max - max) - 1 : 0;
    if (rest >= 1) return stats.merge({max, rest, 0, 0});
    top = max;
  } else {
    top = max_of_block(z, size);
  }
  // A block of -inf has no maximum to leave out, but may still hold a NaN.
  const A rest = rest_below(greater(top, -kLargest<A>), z, size, &ahead);
  if (top > minus_infinity) {
    stats.merge({top, rest, 0, 0});
  } else {
    stats.rest += rest + 1;
  }
}

// Adds a block whose classes all have the mass `floor`.
template <typename T, typename A>
PDS_INLINE void add_even_mass(RowStats<A>& stats, A floor, const T* z, int64_t size) {
  const A pivot = stats.pivot();
  Vec<A> spread[kChains] = {};
  for_each_value(z, size, nullptr, [&](Vec<A> values, auto count, int chain) PDS_LAMBDA {
    spread[chain] += first_lanes(floor * (pivot - values), count, A{0});
  });
  stats.spread += sum_of_chains<A>(spread);
  stats.mass += floor * static_cast<A>(size);
}

// Fills `q` with the target's mass on a block of classes, without a label's own mass.
template <typename A>
void load_masses(const LossProblem& p, const LossFactors<A>& factors, int64_t row, int64_t begin,
                 int64_t size, A* q) {
  if (p.soft.data) {
    load_line(p.soft, offset_of(p.rows, p.soft, row) + begin * p.soft.step, p.soft.step, size, q);
  }
  const A* weight = static_cast<const A*>(p.weight);
  for_each_vector<A>(size, [&](int64_t i, auto count, int) PDS_LAMBDA {
    const Vec<A> mass = (p.soft.data ? load(q + i) * factors.keep : Vec<A>{}) + factors.floor;
    store(q + i, weight ? mass * load(weight + begin + i, count) : mass);
  });
}

// Returns whether the logits can be used as they lie, and in any order.
PDS_INLINE bool has_fast_path(const LossProblem& p) {
  return p.logits.step == 1 && !p.transforms() && p.has_even_mass();
}

template <typename T>
PDS_INLINE T* row_of(const Rows& rows, const View& view, int64_t row) {
  return static_cast<T*>(view.data) + offset_of(rows, view, row);
}

// Returns the Lookahead for a loop that is the first to read the run at `data`.
PDS_INLINE Lookahead just_ahead_of(const void* data) { return Lookahead{data, 0}.after(4096); }

// Returns the statistics of the tile's classes in a row that is not ignored.
template <typename T, typename A = ComputeType<T>>
RowStats<A> stats_of_row(const LossProblem& p, const LossFactors<A>& factors, int64_t row,
                         Tile tile, Lookahead ahead) {
  const int64_t step = p.logits.step;
  const T* x = row_of<const T>(p.rows, p.logits, row);
  auto stats = RowStats<A>::empty();
  for (int64_t begin = tile.begin; begin < tile.end; begin += kBlock) {
    const int64_t size = lesser(kBlock, tile.end - begin);
    const T* block = x + begin * step;
    if (has_fast_path(p)) {
      add_block(stats, block, size, ahead.after((begin - tile.begin) * sizeof(T)));
      if (p.has_dense_target()) add_even_mass(stats, factors.floor, block, size);
      continue;
    }
    alignas(64) A z[kBlock];
    alignas(64) A q[kBlock];
    load_line(block, step, size, z);
    if (p.transforms()) transform_line(factors, size, z);
    add_block(stats, z, size, Lookahead{block + size * step, sizeof(T) < sizeof(A) ? 1 : 0});
    if (!p.has_even_mass()) {
      const A pivot = stats.pivot();
      load_masses(p, factors, row, begin, size, q);
      stats.mass += sum_over<A>(size, [&](int64_t i) PDS_LAMBDA { return load(q + i); });
      stats.spread += sum_over<A>(
          size, [&](int64_t i) PDS_LAMBDA { return load(q + i) * (pivot - load(z + i)); });
    } else if (p.has_dense_target()) {
      add_even_mass(stats, factors.floor, z, size);
    }
  }
  if (const int64_t label = p.label_in(row, tile.begin, tile.end); label >= 0) {
    add_label(p, factors, label, widen(x[label * step]), stats);
  }
  return stats;
}

// Returns whether a gradient is so large that it will have left the caches before it is used.
// Writing it around them spares reading each of its lines first. The lines at the two ends of a
// row, and the label's, do go through the caches.
PDS_INLINE bool bypasses_caches(const LossProblem& p, const View& out) {
  constexpr int64_t kCachedBytes = 24 << 20;
  const int64_t row_bytes = p.classes * size_of(out.dtype);
  return out.data != p.logits.data && row_bytes >= 32 * kLineBytes &&
         p.rows.count * row_bytes > kCachedBytes;
}

// Writes out[i] = gain exp(x[i] - max) - floor, where all of those numbers are finite.
template <bool kNonTemporal, typename T, typename A>
PDS_INLINE void fast_gradient(T* out, const T* x, int64_t size, Lookahead ahead, A max, A gain,
                              A floor) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    if (floor == 0)
      return map_run<kNonTemporal>(out, x, size, ahead, ScaledExp<A, true>(max, gain));
  }
  const ScaledExp<A> exp(max, gain);
  map_run<kNonTemporal>(out, x, size, ahead,
                        [&](Vec<A> logits) PDS_LAMBDA { return exp.plus(logits, splat(-floor)); });
}

// Writes zeros to the tile's classes in one row of the gradient.
template <typename T>
PDS_INLINE void clear_row(const GradientProblem& g, int64_t row, Tile tile) {
  T* out = row_of<T>(g.loss.rows, g.out, row);
  if (g.out.step == 1) {
    memset(out + tile.begin, 0, (tile.end - tile.begin) * sizeof(T));
  } else {
    for (int64_t c = tile.begin; c < tile.end; ++c) out[c * g.out.step] = T{};
  }
}

// Writes the gradient of the tile's classes in a row that is not ignored. See map_run for
// kNonTemporal.
template <typename T, bool kNonTemporal, typename A = ComputeType<T>>
void gradient_of_row(const GradientProblem& g, const LossFactors<A>& factors, SavedRow<A> saved,
                     int64_t row, Tile tile, Lookahead ahead) {
  const LossProblem& p = g.loss;
  const int64_t step = p.logits.step;
  const int64_t out_step = g.out.step;
  const T* x = row_of<const T>(p.rows, p.logits, row);
  T* out = row_of<T>(p.rows, g.out, row);
  const A factor = g.factor_of<A>(row);
  const SavedLanes<A> lanes = in_all_lanes(saved, factor);
  const int64_t label = p.label_in(row, tile.begin, tile.end);
  const A label_logit = label >= 0 ? widen(x[label * step]) : 0;  // before `out` overwrites it

  // A NaN anywhere in the row has made its gain NaN.
  const A gain = (saved.gain + saved.correction) * factor;
  const A floor = factors.floor * factor;
  const bool is_in_range =
      __builtin_isfinite(gain + floor) && ScaledExp<A>::supports(saved.max, gain);
  if (has_fast_path(p) && out_step == 1 && is_in_range) {
    fast_gradient<kNonTemporal>(out + tile.begin, x + tile.begin, tile.end - tile.begin, ahead,
                                saved.max, gain, floor);
  } else {
    alignas(64) A line[kBlock];
    alignas(64) A q[kBlock];
    for (int64_t begin = tile.begin; begin < tile.end; begin += kBlock) {
      const int64_t size = lesser(kBlock, tile.end - begin);
      load_line(x + begin * step, step, size, line);
      load_masses(p, factors, row, begin, size, q);
      for (int64_t i = 0; i < size; i += kLanes<A>) {
        ahead.prefetch_at((begin - tile.begin + i) * step * sizeof(T));
        store(line + i, gradient_of(factors, lanes, load(line + i), load(q + i)));
      }
      store_line(out + begin * out_step, out_step, size, line);
    }
  }
  if (label >= 0) {
    out[label * out_step] = narrow<T>(label_gradient(p, factors, label, label_logit, lanes));
  }
}

}  // namespace pydevsync::cpu::PDS_ISA
