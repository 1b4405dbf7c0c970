// Computes the statistics of each token, and their gradient.
//
// The statistics take a row in blocks that stay in L1, so memory is read once. The gradient is one
// pass that reads and writes.
#include "common/token_statistics.h"

#include "cpu/token_blocks.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

// Returns the first index of `max` in a block that has nothing larger, or else its last index.
template <typename T, typename A>
PDS_INLINE int64_t index_of(A max, const T* values, int64_t size) {
  constexpr int64_t kStretch = kChains * kLanes<A>;
  int64_t index = 0;
  while (index + kStretch < size && max_of_block(values + index, kStretch) != max) {
    index += kStretch;
  }
  while (index + 1 < size && widen(values[index]) != max) ++index;
  return index;
}

// Gives (value - pivot) gain log2(e), less `missed`. A fused multiply-add needs only one
// instruction for it, and what its rounded addend misses is made up for outside the loop.
template <typename A, bool kFused>
struct Exponent {
  A pivot;
  A slope;
  A addend;
  double missed;

  static PDS_INLINE bool can_fuse(double pivot, double gain) {
    return kHasFma && sizeof(A) == 4 && __builtin_fabs(pivot * gain) < 1e5;
  }

  PDS_INLINE Exponent(A pivot, double gain)
      : pivot(pivot),
        slope(static_cast<A>(gain * kLog2E)),
        addend(-pivot * slope),
        missed(kFused ? -double{pivot} * slope - addend : 0) {}

  PDS_INLINE Vec<A> operator()(Vec<A> value) const {
    return kFused ? multiply_add(value, splat(slope), splat(addend)) : (value - pivot) * slope;
  }
};

// Returns the sums of some values relative to `pivot`, with none left out, and their maximum.
// The fast form gives a NaN depth for a value of -inf.
// It has half the usual chains, since AVX2 has no registers for more.
template <bool kAllStatistics, bool kFast, typename T, typename A = ComputeType<T>>
PDS_INLINE TokenSums<double> sums_below(double pivot, double gain, const T* values, int64_t size,
                                        A inverse_classes, Lookahead ahead) {
  const A minus_infinity = static_cast<A>(-INFINITY);
  const Exponent<A, kFast> exponent_of(pivot_of(static_cast<A>(pivot)), gain);
  Vec<A> max[] = {splat(minus_infinity), splat(minus_infinity)};
  Vec<A> rest[2] = {};
  Vec<A> depth[2] = {};
  Vec<A> squares = {};
  Vec<A> mean = {};
  for_each_value(values, size, &ahead, [&](Vec<A> value, auto count, int chain) PDS_LAMBDA {
    if constexpr (kAllStatistics) mean = multiply_add(value, splat(inverse_classes), mean);
    value = first_lanes(value, count, minus_infinity);
    max[chain % 2] = max_of(max[chain % 2], value);
    Vec<A> exponent = exponent_of(value);
    if constexpr (!kFast || !std::is_same_v<decltype(count), Whole>) {
      exponent = at_least(exponent, -kDeepest<A>);
    }
    const Vec<A> e = exp2_nonpositive<A>(exponent);
    rest[chain % 2] += e;
    depth[chain % 2] = multiply_add(e, exponent, depth[chain % 2]);
    if constexpr (kAllStatistics) squares = multiply_add(e, e, squares);
  });
  TokenSums<double> sums{gain,
                         max_of_lanes<A>(max_of(max[0], max[1])),
                         sum_of_lanes<A>(rest[0] + rest[1]),
                         sum_of_lanes<A>(squares),
                         sum_of_lanes<A>(depth[0] + depth[1]) / kLog2E,
                         sum_of_lanes<A>(mean)};
  if constexpr (kFast) sums.shift_by(exponent_of.missed / kLog2E);
  return sums;
}

// Adds a block in one pass against the maximum so far, or returns false if a class in it stands out
// or is -inf. If the block raises the maximum, `top` becomes its first class, for the caller to
// search from.
template <bool kAllStatistics, typename T, typename A = ComputeType<T>>
PDS_INLINE bool try_add_fast(TokenSums<double>& sums, const T* values, int64_t begin, int64_t size,
                             A inverse_classes, Lookahead ahead) {
  constexpr double kLargestRise = 4;
  if (!Exponent<A, true>::can_fuse(sums.max, sums.gain)) return false;
  auto block =
      sums_below<kAllStatistics, true>(sums.max, sums.gain, values, size, inverse_classes, ahead);
  const double rise = (block.max - sums.max) * sums.gain;
  if (block.depth != block.depth || rise > kLargestRise) return false;
  if (rise <= 0) {
    sums.add(block);
    return true;
  }
  block.shift_by(-rise);
  block.rest -= 1;
  block.squares -= 1;
  block.top = static_cast<int>(begin);
  // A smaller rest would have lost digits to that subtraction.
  if (block.rest < 1) return false;
  sums.merge(block);
  return true;
}

// Adds the unscaled values of the classes from `begin` on.
template <bool kAllStatistics, typename T, typename A = ComputeType<T>>
PDS_INLINE void add_classes(TokenSums<double>& sums, const T* values, int64_t begin, int64_t size,
                            A inverse_classes, Lookahead ahead) {
  if (try_add_fast<kAllStatistics>(sums, values, begin, size, inverse_classes, ahead)) return;
  const auto add_range = [&](int64_t first, int64_t end) PDS_LAMBDA {
    sums.add(sums_below<kAllStatistics, false>(sums.max, sums.gain, values + first, end - first,
                                               inverse_classes, ahead.after(first * sizeof(T))));
  };
  const A max = max_of_block(values, size);
  int64_t done = 0;
  if (max > sums.max) {
    const int64_t top = index_of(max, values, size);
    sums.merge({sums.gain, max, 0, 0, 0, max * inverse_classes, static_cast<int>(begin + top)});
    add_range(0, top);
    done = top + 1;
  }
  add_range(done, size);
}

// Returns the results of a row that is not ignored.
template <bool kAllStatistics, typename T, typename A = ComputeType<T>>
TokenRow<A> stats_of_token(const LossProblem& p, const Scaling<A>& scaling, int64_t row) {
  const Line line(p.rows, p.logits, row);
  const T* logits = row_of<const T>(p.rows, p.logits, row);
  const A inverse_classes = 1 / static_cast<A>(p.classes);
  auto sums = TokenSums<double>::empty(scaling.gain);
  alignas(64) A block[kBlock];
  if (p.logits.step == 1 && scaling.is_identity()) {
    // These blocks need no buffer beside them in L1, and each costs several sums across lanes.
    for (int64_t begin = 0; begin < p.classes; begin += 2 * kBlock) {
      const int64_t size = lesser(2 * kBlock, p.classes - begin);
      add_classes<kAllStatistics>(sums, logits + begin, begin, size, inverse_classes,
                                  just_ahead_of(logits + begin));
    }
  } else {
    for (int64_t begin = 0; begin < p.classes; begin += kBlock) {
      const int64_t size = lesser(kBlock, p.classes - begin);
      line.read(scaling, begin, size, block);
      add_classes<kAllStatistics>(sums, block, begin, size, inverse_classes,
                                  line.lookahead<A>(begin + size));
    }
  }
  // try_add_fast may have left the top at the start of its block.
  for (int64_t begin = sums.top; begin < p.classes; begin += kBlock) {
    const int64_t size = lesser(kBlock, p.classes - begin);
    line.read(scaling, begin, size, block);
    const int64_t index = index_of(static_cast<A>(sums.max), block, size);
    if (block[index] != sums.max) continue;
    sums.top = static_cast<int>(begin + index);
    break;
  }
  const int64_t label = p.label_in(row, 0, p.classes);
  return finish_token_row(p, row, sums, label < 0 ? 0 : line.read_one(scaling, label));
}

void stats(const TokenProblem& problem, int64_t first_row, int64_t end_row) {
  [[maybe_unused]] const FlushSubnormals flush;
  const LossProblem& p = problem.student;
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const Scaling<ComputeType<T>> scaling(p.scale, p.softcap);
    for (int64_t row = first_row; row < end_row; ++row) {
      auto& result = static_cast<TokenRow<ComputeType<T>>*>(problem.stats)[row];
      if (p.ignores(row)) {
        result = {};
      } else if (problem.all_statistics) {
        result = stats_of_token<true, T>(p, scaling, row);
      } else {
        result = stats_of_token<false, T>(p, scaling, row);
      }
    }
  });
}

// Writes the gradient of a contiguous row that has no cap, no per_exp and no constant.
template <bool kNonTemporal, bool kFused, typename T, typename A>
PDS_INLINE void fast_gradient_of_token(T* out, const T* logits, int64_t size, A max, A gain,
                                       const TokenGradient<A>& gradient) {
  const Exponent<A, kFused> exponent_of(max, gain);
  const double missed = exponent_of.missed / kLog2E;
  const double factor = gain * exp(missed);
  const Vec<A> base = splat(static_cast<A>((gradient.base + gradient.per_depth * missed) * factor));
  const Vec<A> per_exponent = splat(static_cast<A>(gradient.per_depth * factor / kLog2E));
  map_run<kNonTemporal>(out, logits, size, just_ahead_of(logits), [=](Vec<A> value) PDS_LAMBDA {
    const Vec<A> exponent = at_least(exponent_of(value), -kDeepest<A>);
    const Vec<A> weight = multiply_add(per_exponent, exponent, base);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return exp2_by(kCoarseFit, exponent) * weight;
    } else {
      return exp2_nonpositive<A>(exponent) * weight;
    }
  });
}

// Writes the gradient of a row that is not ignored. It treats all classes alike, and then corrects
// the label's entry and the maximum's.
template <typename T, bool kNonTemporal, typename A = ComputeType<T>>
void gradient_of_token(const TokenProblem& problem, const Scaling<A>& scaling, int64_t row) {
  const LossProblem& p = problem.student;
  const Line line(p.rows, p.logits, row);
  const Line out(p.rows, problem.out, row);
  const TokenRow<A> saved = static_cast<const TokenRow<A>*>(problem.stats)[row];
  const auto factors = static_cast<const TokenFactors<A>*>(problem.factor)[row];
  const int64_t label = p.label_in(row, 0, p.classes);
  const TokenGradient<A> gradient(saved, factors, label, p.classes);
  const auto for_z = [&](Vec<A> value) PDS_LAMBDA {
    const Vec<A> below = clamp_depth<A>((value - saved.max) * scaling.gain);
    return gradient.of(below, exp_nonpositive<A>(below));
  };
  const A at_label = label < 0 ? 0 : line.read_one(scaling, label);  // before `out` overwrites it

  const bool have_same_layout =
      p.logits.step == 1 && out.view.step == 1 && out.view.dtype == p.logits.dtype;
  const bool has_fast_form = gradient.per_exp == 0 && gradient.constant == 0 &&
                             __builtin_isfinite(gradient.base + gradient.per_depth * kDeepest<A>);
  if (have_same_layout && has_fast_form && scaling.is_identity()) {
    T* to = row_of<T>(p.rows, out.view, row);
    const T* from = row_of<T>(p.rows, p.logits, row);
    if (Exponent<A, true>::can_fuse(saved.max, scaling.gain)) {
      fast_gradient_of_token<kNonTemporal, true>(to, from, p.classes, saved.max, scaling.gain,
                                                 gradient);
    } else {
      fast_gradient_of_token<kNonTemporal, false>(to, from, p.classes, saved.max, scaling.gain,
                                                  gradient);
    }
  } else {
    alignas(64) A block[kBlock];
    for (int64_t begin = 0; begin < p.classes; begin += kBlock) {
      const int64_t size = lesser(kBlock, p.classes - begin);
      const Lookahead ahead = line.lookahead<A>(begin + size);
      line.read(scaling, begin, size, block);
      for (int64_t i = 0; i < size; i += kLanes<A>) {
        ahead.prefetch_at(i * sizeof(A));
        const Vec<A> value = load(block + i);
        store(block + i, for_z(value) * scaling.derivative(value));
      }
      out.write(begin, size, block);
    }
  }
  if (label >= 0) {
    const A for_label = for_z(splat(at_label))[0] + gradient.on_label;
    out.write_one(label, for_label * scaling.derivative(at_label));
  }
  const A for_top = gradient.at_top * scaling.derivative(saved.max);
  out.write_one(static_cast<int64_t>(saved.argmax), for_top);
}

void gradient(const TokenProblem& problem, int64_t first_row, int64_t end_row) {
  [[maybe_unused]] const FlushSubnormals flush;
  const LossProblem& p = problem.student;
  const bool non_temporal = bypasses_caches(p, problem.out);
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const Scaling<ComputeType<T>> scaling(p.scale, p.softcap);
    for (int64_t row = first_row; row < end_row; ++row) {
      if (p.ignores(row)) {
        Line(p.rows, problem.out, row).clear(p.classes);
      } else if (non_temporal) {
        gradient_of_token<T, true>(problem, scaling, row);
      } else {
        gradient_of_token<T, false>(problem, scaling, row);
      }
    }
  });
  if (non_temporal) finish_streaming();
}

}  // namespace

extern const TokenKernels kTokenStatistics{stats, gradient};

}  // namespace pydevsync::cpu::PDS_ISA
