// Computes the divergence of each row of a student from the teacher's, and its gradient.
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

// Supplies the functions that ClassFormulas needs, on single numbers.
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

// Returns the formulas for a row whose DivergenceRow has been written.
template <typename A>
PDS_DEVICE Formulas<A> formulas_of(const TokenLaunch<A>& args, int64_t row) {
  const auto saved = load(static_cast<const DivergenceRow<A>*>(args.p.stats) + row);
  return {saved, args.student_scaling.gain, args.teacher_scaling.gain, args.p.beta};
}

// Returns the Normalizer of a few unscaled values. It leaves their differences from the maximum in
// `values`, and the exponentials of those in `exponentials`.
template <typename A, int kCount>
PDS_DEVICE Normalizer<A> normalize(A gain, A (&values)[kCount], A (&exponentials)[kCount]) {
  Normalizer<A> normalizer{gain, static_cast<A>(-INFINITY), 0};
#pragma unroll
  for (int i = 0; i < kCount; ++i) normalizer.max = fmax(normalizer.max, values[i]);
  A ties = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = normalizer.below(values[i]);
    exponentials[i] = exp_nonpositive(values[i]);
    if (values[i] == 0) {
      ties += 1;
    } else {
      normalizer.rest += exponentials[i];
    }
  }
  normalizer.rest += fmax(ties - 1, A{0});
  return normalizer;
}

// Adds a batch of classes to a thread's sums. It overwrites the batch's values.
template <typename A, typename Values>
PDS_DEVICE void add_batch(KlSums<A>& sums, Values& batch) {
  A exponentials[Values::kCount];
  KlSums<A> of_batch{};
  of_batch.second = normalize(sums.second.gain, batch.second, exponentials);
  of_batch.first = normalize(sums.first.gain, batch.first, exponentials);
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
    if (exponentials[i] > 0)
      of_batch.cross = fma(exponentials[i], batch.first[i] - batch.second[i], of_batch.cross);
  }
  sums.merge(of_batch);
}

// Writes the KlSums of each part of each row. T is the type of the first of the KlSums.
template <typename T, typename A = ComputeType<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    kl_sums_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const RowSegment segment(args.p.student, args.plan);
  auto sums = KlSums<A>::empty(1, 1);
  if (args.is_active(segment.row)) {
    const bool teacher_first = teacher_is_first(args.p);
    const Input<A> first = teacher_first ? args.teacher(segment) : args.student(segment);
    const Input<A> second = teacher_first ? args.student(segment) : args.teacher(segment);
    sums = KlSums<A>::empty(first.scaling.gain, second.scaling.gain);
    Walk<T, 2, false>{first, second}.run(segment, [&](auto& batch) { add_batch(sums, batch); });
  }
  args.store_part(segment, sums);
}

// Merges each row's parts into its DivergenceRow, with one thread for a row.
template <typename A>
__global__ void __launch_bounds__(kThreads, 1)
    kl_finish_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const int64_t row = row_of_thread();
  if (row >= args.p.student.rows.count) return;
  DivergenceRow<A> result{};
  if (args.is_active(row))
    result = finish_kl<A>(args.p, args.template merged_parts<KlSums<A>>(row));
  store(static_cast<DivergenceRow<A>*>(args.p.stats) + row, result);
}

// Reads the rows a second time, and writes the MixtureSums of each part of each row.
template <typename T, typename A = ComputeType<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    mixture_sums_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const RowSegment segment(args.p.student, args.plan);
  MixtureSums<A> sums{};
  if (args.is_active(segment.row)) {
    const Formulas<A> formulas = formulas_of(args, segment.row);
    Walk<T, 2, false>{args.student(segment), args.teacher(segment)}.run(segment, [&](auto& batch) {
      MixtureSums<A> of_batch{};
#pragma unroll
      for (int i = 0; i < batch.kCount; ++i) {
        of_batch.merge(formulas.mixture_terms(batch.first[i], batch.second[i]));
      }
      sums.merge(of_batch);
    });
  }
  args.store_part(segment, sums);
}

// Merges each row's MixtureSums into its DivergenceRow, with one thread for a row.
template <typename A>
__global__ void __launch_bounds__(kThreads, 1)
    mixture_finish_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const int64_t row = row_of_thread();
  if (!args.is_active(row)) return;
  auto* stats = static_cast<DivergenceRow<A>*>(args.p.stats) + row;
  DivergenceRow<A> result = load(stats);
  finish_mixture(args.p, args.template merged_parts<MixtureSums<A>>(row), result);
  store(stats, result);
}

// Writes the gradient of the student's logits, which is zero in an ignored row.
template <typename T, typename A = ComputeType<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    divergence_gradient_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const TokenProblem& p = args.p;
  const RowSegment segment(p.student, args.plan);
  if (segment.row >= p.student.rows.count) return;
  const Line out = args.line(p.out, segment);
  if (p.student.ignores(segment.row)) return out.clear(segment);

  const Formulas<A> formulas = formulas_of(args, segment.row);
  const A factor = load(static_cast<const A*>(p.factor) + segment.row * p.factor_step);
  const bool is_forward = p.beta == 0;
  const bool is_reverse = p.beta == 1;
  Walk<T, 2, true>{args.student(segment), args.teacher(segment), out}.run(
      segment, [&](auto& batch) {
        const auto write = [&](auto for_z) {
#pragma unroll
          for (int i = 0; i < batch.kCount; ++i) {
            const A slope = args.student_scaling.derivative(batch.first[i]) * factor;
            batch.first[i] = for_z(batch.first[i], batch.second[i]) * slope;
          }
        };
        if (is_forward) {
          write(
              [&](A student, A teacher) { return formulas.forward_kl_gradient(student, teacher); });
        } else if (is_reverse) {
          write(
              [&](A student, A teacher) { return formulas.reverse_kl_gradient(student, teacher); });
        } else {
          write([&](A student, A teacher) { return formulas.mixture_gradient(student, teacher); });
        }
      });
}

}  // namespace

// The MixtureSums are smaller, and use the same memory afterwards.
int64_t divergence_scratch_bytes(const TokenProblem& p) {
  const bool is_double = p.student.logits.dtype == DType::kFloat64;
  const int64_t bytes_per_part = is_double ? sizeof(KlSums<double>) : sizeof(KlSums<float>);
  return plan_for_sums(p).parts * p.student.rows.count * bytes_per_part;
}

void divergence_stats(DeviceStream stream, const TokenProblem& p, void* scratch) {
  const DeviceGuard guard(stream.device);
  const RowPlan plan = plan_for_sums(p);
  const int64_t blocks = plan.blocks(p.student);
  const int64_t finish_blocks = ceil_div(p.student.rows.count, kThreads);
  with_type(teacher_is_first(p) ? p.teacher.dtype : p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<ComputeType<T>> args(p, plan, scratch);
    launch(kl_sums_kernel<T>, blocks, stream.handle, args);
    launch(kl_finish_kernel<ComputeType<T>>, finish_blocks, stream.handle, args);
    if (!has_mixture(p)) return;
    launch(mixture_sums_kernel<T>, blocks, stream.handle, args);
    launch(mixture_finish_kernel<ComputeType<T>>, finish_blocks, stream.handle, args);
  });
}

void divergence_gradient(DeviceStream stream, const TokenProblem& p) {
  const DeviceGuard guard(stream.device);
  with_type(p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<ComputeType<T>> args(p, plan_for_gradient(p), nullptr);
    launch(divergence_gradient_kernel<T>, args.plan.blocks(p.student), stream.handle, args);
  });
}

}  // namespace pydevsync::cuda
