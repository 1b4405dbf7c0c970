// The divergence of each row of a student from the teacher's, and its gradient.
//
// Each thread sums its classes, and its group merges the sums in a fixed order. No probability is
// stored.
//
// Cost: a KL reads both logits once, and a mixture twice. The gradient reads both, and writes one.
// An ignored row is never read.
#include "common/divergence.h"
#include "cuda/token_batches.h"
#include "cuda/tokens.h"

namespace pydevsync::cuda {
namespace {

template <typename A>
struct ScalarMath;

template <>
struct ScalarMath<double> {
  using Value = double;

  static PDS_DEVICE double exp(double x) { return exp_nonpositive(x); }
  static PDS_DEVICE ExpAndLessOne<double> exp_and_less_one(double x) { return {exp(x), expm1(x)}; }
  static PDS_DEVICE double log_one_plus(double x, double sum) {
    return x > -0.5 ? log1p(x) : log(sum);
  }
};

// Near 0, a series keeps the digits that the special-function unit would lose. Both functions are
// within 3e-6 of their own value.
template <>
struct ScalarMath<float> {
  using Value = float;

  static PDS_DEVICE float exp(float x) { return exp_nonpositive(x); }

  static PDS_DEVICE ExpAndLessOne<float> exp_and_less_one(float x) {
    const float power = exp(x);
    const float series = x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f)))));
    return {power, x > -0.125f ? series : power - 1};
  }

  static PDS_DEVICE float log_one_plus(float x, float sum) {
    const float series = x * (1 - x * (1 / 2.f - x * (1 / 3.f - x * (1 / 4.f - x * (1 / 5.f)))));
    // The sum is 0 if beta is too small for a float, and its logarithm is then multiplied by 0.
    return x > -0.0625f ? series : fast_log2(sum < FLT_MIN ? FLT_MIN : sum) * (1 / kLog2E);
  }
};

template <typename A>
using Formulas = ClassFormulas<A, ScalarMath<A>>;

template <typename A>
PDS_DEVICE Formulas<A> formulas_of(const TokenLaunch<A>& args, int64_t row) {
  const auto saved = load(static_cast<const DivergenceRow<A>*>(args.p.stats) + row);
  return {saved, args.student_scaling.gain, args.teacher_scaling.gain, args.p.beta};
}

// Returns the Normalizer of a few unscaled values. It leaves their differences from the maximum in
// `values`, and the exponentials of those in `shares`.
template <typename A, int kCount>
PDS_DEVICE Normalizer<A> normalize(A gain, A (&values)[kCount], A (&shares)[kCount]) {
  Normalizer<A> normalizer{gain, static_cast<A>(-INFINITY), 0};
#pragma unroll
  for (int i = 0; i < kCount; ++i) normalizer.max = fmax(normalizer.max, values[i]);
  A ties = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = normalizer.below(values[i]);
    shares[i] = exp_nonpositive(values[i]);
    if (values[i] == 0) {
      ties += 1;
    } else {
      normalizer.rest += shares[i];
    }
  }
  normalizer.rest += fmax(ties - 1, A{0});
  return normalizer;
}

template <typename A, typename Values>
PDS_DEVICE void add_batch(KlSums<A>& sums, Values& batch) {
  A shares[Values::kCount];
  KlSums<A> own{};
  own.second = normalize(sums.second.gain, batch.second, shares);
  own.first = normalize(sums.first.gain, batch.first, shares);
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
    if (shares[i] > 0) own.cross = fma(shares[i], batch.first[i] - batch.second[i], own.cross);
  }
  sums.merge(own);
}

// T is the type of the first of the KlSums.
template <typename T, typename A = Wide<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    kl_sums_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const RowShare share(args.p.student, args.plan);
  auto sums = KlSums<A>::empty(1, 1);
  if (args.counts(share.row)) {
    const bool swaps = teacher_is_first(args.p);
    const Input<A> first = swaps ? args.teacher(share) : args.student(share);
    const Input<A> second = swaps ? args.student(share) : args.teacher(share);
    sums = KlSums<A>::empty(first.scaling.gain, second.scaling.gain);
    Walk<T, 2, false>{first, second}.run(share, [&](auto& batch) { add_batch(sums, batch); });
  }
  args.store_part(share, sums);
}

template <typename A>
__global__ void __launch_bounds__(kThreads, 1)
    kl_finish_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const int64_t row = own_row();
  if (row >= args.p.student.rows.count) return;
  DivergenceRow<A> result{};
  if (args.counts(row)) result = finish_kl<A>(args.p, args.template merged_parts<KlSums<A>>(row));
  store(static_cast<DivergenceRow<A>*>(args.p.stats) + row, result);
}

template <typename T, typename A = Wide<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    mixture_sums_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const RowShare share(args.p.student, args.plan);
  MixtureSums<A> sums{};
  if (args.counts(share.row)) {
    const Formulas<A> formulas = formulas_of(args, share.row);
    Walk<T, 2, false>{args.student(share), args.teacher(share)}.run(share, [&](auto& batch) {
      MixtureSums<A> of_batch{};
#pragma unroll
      for (int i = 0; i < batch.kCount; ++i) {
        of_batch.merge(formulas.mixture_terms(batch.first[i], batch.second[i]));
      }
      sums.merge(of_batch);
    });
  }
  args.store_part(share, sums);
}

template <typename A>
__global__ void __launch_bounds__(kThreads, 1)
    mixture_finish_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const int64_t row = own_row();
  if (!args.counts(row)) return;
  auto* stats = static_cast<DivergenceRow<A>*>(args.p.stats) + row;
  DivergenceRow<A> result = load(stats);
  finish_mixture(args.p, args.template merged_parts<MixtureSums<A>>(row), result);
  store(stats, result);
}

template <typename T, typename A = Wide<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    divergence_gradient_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const TokenProblem& p = args.p;
  const RowShare share(p.student, args.plan);
  if (share.row >= p.student.rows.count) return;
  const Line out = args.line(p.out, share);
  if (p.student.ignores(share.row)) return out.clear(share);

  const Formulas<A> formulas = formulas_of(args, share.row);
  const A factor = load(static_cast<const A*>(p.factor) + share.row * p.factor_step);
  const bool is_forward = p.beta == 0, is_reverse = p.beta == 1;
  Walk<T, 2, true>{args.student(share), args.teacher(share), out}.run(share, [&](auto& batch) {
    const auto write = [&](auto for_z) {
#pragma unroll
      for (int i = 0; i < batch.kCount; ++i) {
        const A slope = args.student_scaling.derivative(batch.first[i]) * factor;
        batch.first[i] = for_z(batch.first[i], batch.second[i]) * slope;
      }
    };
    if (is_forward) {
      write([&](A student, A teacher) { return formulas.forward_kl_gradient(student, teacher); });
    } else if (is_reverse) {
      write([&](A student, A teacher) { return formulas.reverse_kl_gradient(student, teacher); });
    } else {
      write([&](A student, A teacher) { return formulas.mixture_gradient(student, teacher); });
    }
  });
}

}  // namespace

// The MixtureSums are smaller, and use the same memory afterwards.
int64_t divergence_scratch_bytes(const TokenProblem& p) {
  const bool is_double = p.student.logits.dtype == DType::kFloat64;
  const int64_t each = is_double ? sizeof(KlSums<double>) : sizeof(KlSums<float>);
  return plan_for_sums(p).parts * p.student.rows.count * each;
}

void divergence_stats(Place place, const TokenProblem& p, void* scratch) {
  const DeviceGuard guard(place.device);
  const RowPlan plan = plan_for_sums(p);
  const int64_t blocks = plan.blocks(p.student);
  const int64_t finish_blocks = ceil_div(p.student.rows.count, kThreads);
  with_type(teacher_is_first(p) ? p.teacher.dtype : p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<Wide<T>> args(p, plan, scratch);
    launch(kl_sums_kernel<T>, blocks, place.stream, args);
    launch(kl_finish_kernel<Wide<T>>, finish_blocks, place.stream, args);
    if (!has_mixture(p)) return;
    launch(mixture_sums_kernel<T>, blocks, place.stream, args);
    launch(mixture_finish_kernel<Wide<T>>, finish_blocks, place.stream, args);
  });
}

void divergence_gradient(Place place, const TokenProblem& p) {
  const DeviceGuard guard(place.device);
  with_type(p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<Wide<T>> args(p, plan_for_gradient(p), nullptr);
    launch(divergence_gradient_kernel<T>, args.plan.blocks(p.student), place.stream, args);
  });
}

}  // namespace pydevsync::cuda
