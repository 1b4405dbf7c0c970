// Cross-entropy with vectors along each row: the layout for long rows.
//
// Forward takes a row in blocks that stay in L1. The first pass widens a block and finds its
// maximum; the second sums the exponentials while it prefetches the next block, so memory is read
// once and is never idle. Backward is one pass that reads and writes.
#include "cpu/kernels.h"
#include "cpu/loss_math.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

constexpr int64_t kBlock = 1024;

// Widens a contiguous block into z and returns its maximum.
template <typename T, typename A>
PDS_INLINE A stage(const T* from, int64_t size, A* z) {
  const Vec<A> lowest = splat(-kLargest<A>);
  Vec<A> max[kChains] = {lowest, lowest, lowest, lowest};
  for_each_vector<A>(size, [&](int64_t i, auto count, int chain) PDS_LAMBDA {
    const Vec<A> x = load(from + i, count);
    store(z + i, x);
    max[chain] = max_of(max[chain], first_lanes(x, count, -kLargest<A>));
  });
  return max_of_lanes<A>(max_of(max_of(max[0], max[1]), max_of(max[2], max[3])));
}

// The sum of term(index) over the vectors of a block.
template <typename A, typename Term>
PDS_INLINE A sum_over(int64_t size, Term term) {
  Vec<A> sum[kChains] = {};
  for_each_vector<A>(size, [&](int64_t i, auto count, int chain)
                               PDS_LAMBDA { sum[chain] += first_lanes(term(i), count, A{0}); });
  return sum_of_lanes<A>((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

// The target's mass on a block of classes, leaving out a label's own share.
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

// Whether every class but the label has the same mass.
PDS_INLINE bool has_even_mass(const LossProblem& p) {
  return !p.soft.data && !(p.weight && p.smoothing != 0);
}

template <typename T, typename A = Wide<T>>
PDS_INLINE RowStats<A> stats_of_row(const LossProblem& p, const LossFactors<A>& factors,
                                    int64_t row, Tile tile) {
  alignas(64) A z[kBlock], q[kBlock];
  const int64_t step = p.logits.step;
  const T* x = static_cast<const T*>(p.logits.data) + offset_of(p.rows, p.logits, row);
  auto stats = RowStats<A>::empty();
  for (int64_t begin = tile.begin; begin < tile.end; begin += kBlock) {
    const int64_t size = lesser(kBlock, tile.end - begin);
    const T* block = x + begin * step;
    if (step == 1 && !p.transforms()) {
      stats.raise_max(stage(block, size, z));
    } else {
      load_line(block, step, size, z);
      if (p.transforms()) transform_line(factors, size, z);
      stats.raise_max(stage(z, size, z));
    }
    const A max = stats.max;
    stats.sum += sum_over<A>(size, [&](int64_t i) PDS_LAMBDA {
      prefetch(block, (i + kBlock) * sizeof(T));
      return exp_nonpositive<A>(load(z + i) - max);
    });
    if (!has_even_mass(p)) {
      load_masses(p, factors, row, begin, size, q);
      stats.mass += sum_over<A>(size, [&](int64_t i) PDS_LAMBDA { return load(q + i); });
      stats.spread += sum_over<A>(
          size, [&](int64_t i) PDS_LAMBDA { return load(q + i) * (max - load(z + i)); });
    } else if (p.dense()) {
      stats.mass += factors.floor * static_cast<A>(size);
      stats.spread += sum_over<A>(
          size, [&](int64_t i) PDS_LAMBDA { return factors.floor * (max - load(z + i)); });
    }
  }
  if (const int64_t label = p.label_in(row, tile.begin, tile.end); label >= 0) {
    add_label(p, factors, label, widen(x[label * step]), stats);
  }
  return stats;
}

template <typename T, typename A = Wide<T>>
PDS_INLINE void gradient_of_row(const GradientProblem& g, const LossFactors<A>& factors,
                                int64_t row, Tile tile) {
  const LossProblem& p = g.loss;
  const int64_t step = p.logits.step, out_step = g.out.step;
  const T* x = static_cast<const T*>(p.logits.data) + offset_of(p.rows, p.logits, row);
  T* out = static_cast<T*>(g.out.data) + offset_of(p.rows, g.out, row);
  if (p.ignores(row)) {
    if (out_step == 1) {
      memset(out + tile.begin, 0, (tile.end - tile.begin) * sizeof(T));
    } else {
      for (int64_t c = tile.begin; c < tile.end; ++c) out[c * out_step] = T{};
    }
    return;
  }
  const SavedRow<A> saved = static_cast<const SavedRow<A>*>(g.saved)[row];
  const A upstream = g.upstream_of<A>(row);
  const int64_t label = p.label_in(row, tile.begin, tile.end);
  const A label_logit = label >= 0 ? widen(x[label * step]) : 0;  // before `out` overwrites it

  if (step == 1 && out_step == 1 && !p.transforms() && has_even_mass(p)) {
    const Vec<A> gain = splat(saved.gain * upstream), floor = splat(-factors.floor * upstream);
    const T* from = x + tile.begin;
    T* to = out + tile.begin;
    int64_t size = tile.end - tile.begin;
    const auto gradient = [=](Vec<A> logits) PDS_LAMBDA {
      return multiply_add(exp_nonpositive<A>(logits - saved.max), gain, floor);
    };
    // A NaN anywhere in the row has made its gain NaN.
    if constexpr (std::is_same_v<T, BFloat16>) {
      const int64_t done =
          __builtin_isfinite(gain[0] + floor[0]) ? map_pairs(to, from, size, gradient) : 0;
      from += done, to += done, size -= done;
    }
    for_each_vector<A>(size, [=](int64_t i, auto count, int) PDS_LAMBDA {
      prefetch(from + i, 4096);
      store(to + i, gradient(load(from + i, count)), count);
    });
  } else {
    alignas(64) A line[kBlock], q[kBlock];
    for (int64_t begin = tile.begin; begin < tile.end; begin += kBlock) {
      const int64_t size = lesser(kBlock, tile.end - begin);
      load_line(x + begin * step, step, size, line);
      load_masses(p, factors, row, begin, size, q);
      for (int64_t i = 0; i < size; i += kLanes<A>) {
        prefetch(x + begin * step, (i + kBlock) * sizeof(T));
        store(line + i, gradient_of(factors, load(line + i), load(q + i), splat(saved.max),
                                    splat(saved.gain), splat(upstream)));
      }
      store_line(out + begin * out_step, out_step, size, line);
    }
  }
  if (label >= 0) {
    out[label * out_step] =
        narrow<T>(label_gradient(p, factors, label, label_logit, saved, upstream));
  }
}

void stats(const LossProblem& p, Tile tile, void* out) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(p.logits.dtype, [&](auto type) {
    using A = Wide<decltype(type)>;
    const LossFactors<A> factors(p);
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
      static_cast<RowStats<A>*>(out)[row] =
          p.ignores(row) ? RowStats<A>::empty()
                         : stats_of_row<decltype(type)>(p, factors, row, tile);
    }
  });
}

void gradient(const GradientProblem& g, Tile tile) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(g.out.dtype, [&](auto type) {
    const LossFactors<Wide<decltype(type)>> factors(g.loss);
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
      gradient_of_row<decltype(type)>(g, factors, row, tile);
    }
  });
}

}  // namespace

extern const LossKernels kAlong{stats, gradient};

}  // namespace pydevsync::cpu::PDS_ISA
