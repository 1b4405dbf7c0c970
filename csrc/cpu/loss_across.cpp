// Computes cross-entropy with one row in each lane. This layout suits short rows, and (N, C, H, W)
// logits, whose classes are far apart in memory and whose rows are neighbours.
//
// A run is up to kRun rows that lie a constant stride apart. An ignored row shares its cache lines
// with the others, so it is computed like them and its results are dropped.
#include "cpu/kernels.h"
#include "cpu/loss_math.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

constexpr int64_t kRun = 256;
// This many classes are staged at once. Each group costs one more exponential, to move the maximum.
constexpr int64_t kGroup = 16;

struct Run {
  int64_t first_row;
  int64_t size;
};

// Calls body(run) on runs that cover the tile's rows.
template <typename Body>
PDS_INLINE void for_each_run(const Rows& rows, Tile tile, Body body) {
  for (int64_t row = tile.first_row; row < tile.end_row;) {
    const int64_t in_line = rows.sizes[0] - row % rows.sizes[0];
    const int64_t size = lesser(lesser(kRun, in_line), tile.end_row - row);
    body(Run{row, size});
    row += size;
  }
}

// Fills `q` with the target's mass on class `c` for each row of a run, without a label's own mass.
template <typename A>
PDS_INLINE void load_masses(const LossProblem& p, const LossFactors<A>& factors, Run run, int64_t c,
                            A* q) {
  if (p.soft.data) {
    const int64_t offset = offset_of(p.rows, p.soft, run.first_row) + c * p.soft.step;
    load_line(p.soft, offset, p.soft.strides[0], run.size, q);
  }
  const A weight = p.weight_of<A>(c);
  for (int64_t i = 0; i < run.size; i += kLanes<A>) {
    store(q + i, ((p.soft.data ? load(q + i) * factors.keep : Vec<A>{}) + factors.floor) * weight);
  }
}

// Writes the statistics of the tile's classes for each row of a run.
template <typename T, typename A = ComputeType<T>>
void stats_of_run(const LossProblem& p, Tile tile, Run run, RowStats<A>* out) {
  const LossFactors<A> factors(p);
  alignas(64) A z[kGroup][kRun];
  alignas(64) A q[kRun];
  alignas(64) A max[kRun];
  alignas(64) A rest[kRun] = {};
  alignas(64) A spread[kRun] = {};
  alignas(64) A mass[kRun] = {};
  for (A& value : max) value = RowStats<A>::empty().max;
  const Vec<A> lowest = splat(-kLargest<A>);
  const int64_t step = p.logits.step;
  const int64_t stride = p.logits.strides[0];
  const T* x = static_cast<const T*>(p.logits.data) + offset_of(p.rows, p.logits, run.first_row);

  for (int64_t begin = tile.begin; begin < tile.end; begin += kGroup) {
    const int64_t group = lesser(kGroup, tile.end - begin);
    for (int64_t c = 0; c < group; ++c) {
      load_line(x + (begin + c) * step, stride, run.size, z[c]);
      if (p.transforms()) transform_line(factors, run.size, z[c]);
    }
    for (int64_t i = 0; i < run.size; i += kLanes<A>) {
      // Each class meets the maximum so far, and the lower of the two goes to the rest.
      Vec<A> top = load(max + i);
      Vec<A> lower[kGroup];
      for (int64_t c = 0; c < group; ++c) {
        const Vec<A> value = load(z[c] + i);
        lower[c] = value > top ? top : value;
        top = max_of(top, value);
      }
      const Vec<A> pivot = max_of(top, lowest);
      const Vec<A> fall = max_of(max_of(load(max + i), lowest) - pivot, lowest);
      Vec<A> total = load(rest + i) * exp_nonpositive<A>(fall);
      for (int64_t c = 0; c < group; ++c) {
        // Prefetch the next group of classes, or after the last one the next run's first group.
        const int64_t next = begin + kGroup < tile.end ? (begin + kGroup + c) * step
                                                       : (tile.begin + c) * step + kRun * stride;
        prefetch(x, (next + i * stride) * static_cast<int64_t>(sizeof(T)));
        total += exp_nonpositive<A>(lower[c] - pivot);
      }
      store(max + i, top);
      store(rest + i, total);
      store(spread + i, load(spread + i) - load(mass + i) * fall);
    }
    // Only a dense target has mass on classes other than the label.
    for (int64_t c = 0; p.has_dense_target() && c < group; ++c) {
      load_masses(p, factors, run, begin + c, q);
      for (int64_t i = 0; i < run.size; i += kLanes<A>) {
        const Vec<A> gap = max_of(load(max + i), lowest) - load(z[c] + i);
        store(spread + i, load(spread + i) + load(q + i) * gap);
        store(mass + i, load(mass + i) + load(q + i));
      }
    }
  }
  for (int64_t i = 0; i < run.size; ++i) {
    const int64_t row = run.first_row + i;
    const int64_t label = p.label_in(row, tile.begin, tile.end);
    RowStats<A> stats{max[i], rest[i], spread[i], mass[i]};
    if (label >= 0) add_label(p, factors, label, widen(x[label * step + i * stride]), stats);
    out[row] = p.ignores(row) ? RowStats<A>::empty() : stats;
  }
}

// Writes the gradient of the tile's classes for each row of a run.
template <typename T, typename A = ComputeType<T>>
void gradient_of_run(const GradientProblem& g, Tile tile, Run run) {
  const LossProblem& p = g.loss;
  const LossFactors<A> factors(p);
  alignas(64) A line[kRun];
  alignas(64) A q[kRun] = {};
  alignas(64) A label_mass[kRun] = {};
  alignas(64) A max[kRun] = {};
  alignas(64) A gain[kRun] = {};
  alignas(64) A correction[kRun] = {};
  alignas(64) A factor[kRun] = {};
  // For each row, this is its label's index in the tile, kOutsideTile, or kIgnored. Tiles are
  // narrow enough for a float to hold an index exactly.
  alignas(64) A label_index[kRun] = {};
  constexpr A kOutsideTile = -1;
  constexpr A kIgnored = -2;
  for (int64_t i = 0; i < run.size; ++i) {
    const int64_t row = run.first_row + i;
    const int64_t label = p.label_in(row, tile.begin, tile.end);
    const SavedRow<A> saved = static_cast<const SavedRow<A>*>(g.saved)[row];
    max[i] = saved.max;
    gain[i] = saved.gain;
    correction[i] = saved.correction;
    factor[i] = g.factor_of<A>(row);
    label_index[i] = p.ignores(row) ? kIgnored
                     : label < 0    ? kOutsideTile
                                    : static_cast<A>(label - tile.begin);
    label_mass[i] = label < 0 ? 0 : factors.keep * p.weight_of<A>(label);
  }
  const int64_t step = p.logits.step;
  const int64_t stride = p.logits.strides[0];
  const T* x = static_cast<const T*>(p.logits.data) + offset_of(p.rows, p.logits, run.first_row);
  T* out = static_cast<T*>(g.out.data) + offset_of(p.rows, g.out, run.first_row);
  for (int64_t c = tile.begin; c < tile.end; ++c) {
    load_line(x + c * step, stride, run.size, line);
    if (p.has_dense_target()) load_masses(p, factors, run, c, q);
    for (int64_t i = 0; i < run.size; i += kLanes<A>) {
      prefetch(x, ((c + 2) * step + i * stride) * static_cast<int64_t>(sizeof(T)));
      const Vec<A> index = load(label_index + i);
      const Vec<A> on_label =
          index == static_cast<A>(c - tile.begin) ? load(label_mass + i) : Vec<A>{};
      const SavedLanes<A> saved{load(max + i), load(gain + i), load(correction + i),
                                load(factor + i)};
      const Vec<A> gradient = gradient_of(factors, saved, load(line + i), load(q + i) + on_label);
      store(line + i, index == kIgnored ? Vec<A>{} : gradient);
    }
    store_line(out + c * g.out.step, g.out.strides[0], run.size, line);
  }
}

void stats(const LossProblem& p, Tile tile, void* out) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    for_each_run(p.rows, tile, [&](Run run) {
      stats_of_run<T>(p, tile, run, static_cast<RowStats<ComputeType<T>>*>(out));
    });
  });
}

void gradient(const GradientProblem& g, Tile tile) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(g.out.dtype, [&](auto type) {
    for_each_run(g.loss.rows, tile,
                 [&](Run run) { gradient_of_run<decltype(type)>(g, tile, run); });
  });
}

}  // namespace

extern const LossKernels kAcross{stats, gradient};

}  // namespace pydevsync::cpu::PDS_ISA
