// The statistics of each token, and their gradient.
//
// The statistics take a row in blocks that stay in L1, so memory is read once. The gradient is one
// pass that reads and writes.
#include "common/token_statistics.h"

#include "cpu/token_blocks.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

// Returns the first place of `max` in a block that has nothing larger, or else its last place.
template <typename T, typename A>
PDS_INLINE int64_t place_of(A max, const T* values, int64_t size) {
  constexpr int64_t kStretch = kChains * kLanes<A>;
  int64_t place = 0;
  while (place + kStretch < size && max_of_block(values + place, kStretch) != max) {
    place += kStretch;
  }
  while (place + 1 < size && widen(values[place]) != max) ++place;
  return place;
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
// The quick form gives a NaN depth for a value of -inf.
// It has half the usual chains, since AVX2 has no registers for more.
template <bool kAll, bool kQuick, typename T, typename A = Wide<T>>
PDS_INLINE TokenSums<double> sums_below(double pivot, double gain, const T* values, int64_t size,
                                        A share_of_row, Lookahead ahead) {
  const A none = static_cast<A>(-INFINITY);
  const Exponent<A, kQuick> exponent_of(pivot_of(static_cast<A>(pivot)), gain);
  Vec<A> max[] = {splat(none), splat(none)}, rest[2] = {}, depth[2] = {}, squares = {}, mean = {};
  for_each_value(values, size, &ahead, [&](Vec<A> value, auto count, int chain) PDS_LAMBDA {
    if constexpr (kAll) mean = multiply_add(value, splat(share_of_row), mean);
    value = first_lanes(value, count, none);
    max[chain % 2] = max_of(max[chain % 2], value);
    Vec<A> exponent = exponent_of(value);
    if constexpr (!kQuick || !std::is_same_v<decltype(count), Whole>) {
      exponent = at_least(exponent, -kDeepest<A>);
    }
    const Vec<A> share = exp2_nonpositive<A>(exponent);
    rest[chain % 2] += share;
    depth[chain % 2] = multiply_add(share, exponent, depth[chain % 2]);
    if constexpr (kAll) squares = multiply_add(share, share, squares);
  });
  TokenSums<double> sums{gain,
                         max_of_lanes<A>(max_of(max[0], max[1])),
                         sum_of_lanes<A>(rest[0] + rest[1]),
                         sum_of_lanes<A>(squares),
                         sum_of_lanes<A>(depth[0] + depth[1]) / kLog2E,
                         sum_of_lanes<A>(mean)};
  if constexpr (kQuick) sums.shift_by(exponent_of.missed / kLog2E);
  return sums;
}

// Adds a block in one pass against the maximum so far, unless a class in it stands out or is -inf.
// If the block raises the maximum, `top` becomes its first class, for the caller to search from.
template <bool kAll, typename T, typename A = Wide<T>>
PDS_INLINE bool add_quickly(TokenSums<double>& sums, const T* values, int64_t begin, int64_t size,
                            A share_of_row, Lookahead ahead) {
  constexpr double kLargestRise = 4;
  if (!Exponent<A, true>::can_fuse(sums.max, sums.gain)) return false;
  auto block = sums_below<kAll, true>(sums.max, sums.gain, values, size, share_of_row, ahead);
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
template <bool kAll, typename T, typename A = Wide<T>>
PDS_INLINE void add_classes(TokenSums<double>& sums, const T* values, int64_t begin, int64_t size,
                            A share_of_row, Lookahead ahead) {
  if (add_quickly<kAll>(sums, values, begin, size, share_of_row, ahead)) return;
  const auto add_range = [&](int64_t first, int64_t end) PDS_LAMBDA {
    sums.add(sums_below<kAll, false>(sums.max, sums.gain, values + first, end - first, share_of_row,
                                     ahead.after(first * sizeof(T))));
  };
  const A max = max_of_block(values, size);
  int64_t done = 0;
  if (max > sums.max) {
    const int64_t top = place_of(max, values, size);
    sums.merge({sums.gain, max, 0, 0, 0, max * share_of_row, static_cast<int>(begin + top)});
    add_range(0, top);
    done = top + 1;
  }
  add_range(done, size);
}

template <bool kAll, typename T, typename A = Wide<T>>
TokenRow<A> stats_of_token(const LossProblem& p, const Scaling<A>& scaling, int64_t row) {
  const Line line(p.rows, p.logits, row);
  const T* logits = row_of<const T>(p.rows, p.logits, row);
  const A share_of_row = 1 / static_cast<A>(p.classes);
  auto sums = TokenSums<double>::empty(scaling.gain);
  alignas(64) A block[kBlock];
  if (p.logits.step == 1 && scaling.leaves_logits()) {
    // These blocks need no buffer beside them in L1, and each costs several sums across lanes.
    for (int64_t begin = 0; begin < p.classes; begin += 2 * kBlock) {
      const int64_t size = lesser(2 * kBlock, p.classes - begin);
      add_classes<kAll>(sums, logits + begin, begin, size, share_of_row,
                        just_ahead_of(logits + begin));
    }
  } else {
    for (int64_t begin = 0; begin < p.classes; begin += kBlock) {
      const int64_t size = lesser(kBlock, p.classes - begin);
      line.read(scaling, begin, size, block);
      add_classes<kAll>(sums, block, begin, size, share_of_row, line.lookahead<A>(begin + size));
    }
  }
  // add_quickly may have left the top at the start of its block.
  for (int64_t begin = sums.top; begin < p.classes; begin += kBlock) {
    const int64_t size = lesser(kBlock, p.classes - begin);
    line.read(scaling, begin, size, block);
    const int64_t place = place_of(static_cast<A>(sums.max), block, size);
    if (block[place] != sums.max) continue;
    sums.top = static_cast<int>(begin + place);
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
    const Scaling<Wide<T>> scaling(p.scale, p.softcap);
    for (int64_t row = first_row; row < end_row; ++row) {
      auto& result = static_cast<TokenRow<Wide<T>>*>(problem.stats)[row];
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

// Writes the gradient of a contiguous row that has no cap, no per_share and no constant.
template <bool kStreams, bool kFused, typename T, typename A>
PDS_INLINE void short_gradient(T* out, const T* logits, int64_t size, A max, A gain,
                               const TokenGradient<A>& gradient) {
  const Exponent<A, kFused> exponent_of(max, gain);
  const double missed = exponent_of.missed / kLog2E, factor = gain * exp(missed);
  const Vec<A> base = splat(static_cast<A>((gradient.base + gradient.per_depth * missed) * factor));
  const Vec<A> per_exponent = splat(static_cast<A>(gradient.per_depth * factor / kLog2E));
  map_run<kStreams>(out, logits, size, just_ahead_of(logits), [=](Vec<A> value) PDS_LAMBDA {
    const Vec<A> exponent = at_least(exponent_of(value), -kDeepest<A>);
    const Vec<A> weight = multiply_add(per_exponent, exponent, base);
    if constexpr (std::is_same_v<T, BFloat16>) {
      return exp2_by(kCoarseFit, exponent) * weight;
    } else {
      return exp2_nonpositive<A>(exponent) * weight;
    }
  });
}

template <typename T, bool kStreams, typename A = Wide<T>>
void gradient_of_token(const TokenProblem& problem, const Scaling<A>& scaling, int64_t row) {
  const LossProblem& p = problem.student;
  const Line line(p.rows, p.logits, row), out(p.rows, problem.out, row);
  const TokenRow<A> saved = static_cast<const TokenRow<A>*>(problem.stats)[row];
  const auto factors = static_cast<const TokenFactors<A>*>(problem.factor)[row];
  const int64_t label = p.label_in(row, 0, p.classes);
  const TokenGradient<A> gradient(saved, factors, label, p.classes);
  const auto for_z = [&](Vec<A> value) PDS_LAMBDA {
    const Vec<A> below = not_too_deep<A>((value - saved.max) * scaling.gain);
    return gradient.of(below, exp_nonpositive<A>(below));
  };
  const A at_label = label < 0 ? 0 : line.read_one(scaling, label);  // before `out` overwrites it

  const bool lie_alike =
      p.logits.step == 1 && out.view.step == 1 && out.view.dtype == p.logits.dtype;
  const bool is_short = gradient.per_share == 0 && gradient.constant == 0 &&
                        __builtin_isfinite(gradient.base + gradient.per_depth * kDeepest<A>);
  if (lie_alike && is_short && scaling.leaves_logits()) {
    T* to = row_of<T>(p.rows, out.view, row);
    const T* from = row_of<T>(p.rows, p.logits, row);
    if (Exponent<A, true>::can_fuse(saved.max, scaling.gain)) {
      short_gradient<kStreams, true>(to, from, p.classes, saved.max, scaling.gain, gradient);
    } else {
      short_gradient<kStreams, false>(to, from, p.classes, saved.max, scaling.gain, gradient);
    }
  } else {
    alignas(64) A block[kBlock];
    for (int64_t begin = 0; begin < p.classes; begin += kBlock) {
      const int64_t size = lesser(kBlock, p.classes - begin);
      const Lookahead ahead = line.lookahead<A>(begin + size);
      line.read(scaling, begin, size, block);
      for (int64_t i = 0; i < size; i += kLanes<A>) {
        ahead.ask(i * sizeof(A));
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
  const bool streams = goes_around_caches(p, problem.out);
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const Scaling<Wide<T>> scaling(p.scale, p.softcap);
    for (int64_t row = first_row; row < end_row; ++row) {
      if (p.ignores(row)) {
        Line(p.rows, problem.out, row).clear(p.classes);
      } else if (streams) {
        gradient_of_token<T, true>(problem, scaling, row);
      } else {
        gradient_of_token<T, false>(problem, scaling, row);
      }
    }
  });
  if (streams) finish_streaming();
}

}  // namespace

extern const TokenKernels kTokenStatistics{stats, gradient};

}  // namespace pydevsync::cpu::PDS_ISA
