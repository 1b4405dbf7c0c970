// Computes the statistics of each token from a single read of the logits, and their gradient.
//
// Each thread keeps running TokenSums, and its group merges them in a fixed order. No probability
// is stored.
//
// Cost: one read of the logits for the statistics, and a read and a write for the gradient. An
// ignored row is never read.
#include "common/token_statistics.h"
#include "cuda/token_batches.h"
#include "cuda/tokens.h"

namespace pydevsync::cuda {
namespace {

// Adds classes that come after all those in `sums`. Each meets the maximum so far, and the lower
// of the two goes to the sums. The earlier sums move to the new maximum once for them all.
template <typename A, typename Values>
PDS_DEVICE void add_batch(TokenSums<A>& sums, const Values& batch, A inverse_classes) {
  const A earlier_pivot = pivot_of(sums.max);
  A lower[Values::kCount];
  A mean = 0;
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
    const A value = batch.first[i];
    const bool leads = value > sums.max;
    lower[i] = leads ? sums.max : value;
    sums.top = leads ? batch.index[i] : sums.top;
    sums.max = fmax(sums.max, value);
    if (batch.has(i)) mean = fma(value, inverse_classes, mean);
  }
  const A pivot = pivot_of(sums.max);
  A rest = 0;
  A squares = 0;
  A depth = 0;
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
    const A below = (lower[i] - pivot) * sums.gain;
    const A e = exp_nonpositive(below);
    rest += e;
    squares = fma(e, e, squares);
    depth = fma(e, fmax(below, -kDeepest<A>), depth);
  }
  const A fall = clamp_depth<A>((earlier_pivot - pivot) * sums.gain);
  const A rescale = exp_nonpositive(fall);
  sums.depth = fma(rescale, fma(sums.rest, fall, sums.depth), depth);
  sums.rest = fma(rescale, sums.rest, rest);
  sums.squares = fma(rescale * rescale, sums.squares, squares);
  sums.mean += mean;
}

// Writes the TokenSums of each part of each row.
template <typename T, typename A = ComputeType<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    token_sums_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const RowSegment segment(args.p.student, args.plan);
  const A inverse_classes = 1 / static_cast<A>(args.p.student.classes);
  // The single elements lie on both sides of the packs, so they have sums of their own.
  auto of_packs = TokenSums<A>::empty(args.student_scaling.gain);
  auto of_singles = of_packs;
  if (args.is_active(segment.row)) {
    Walk<T, 1, false>{args.student(segment)}.run(segment, [&](auto& batch) {
      add_batch(batch.kPacked ? of_packs : of_singles, batch, inverse_classes);
    });
  }
  of_packs.merge(of_singles);
  if (of_packs.top != INT32_MAX) of_packs.top += static_cast<int>(segment.begin);
  args.store_part(segment, of_packs);
}

// Merges each row's parts into its TokenRow, with one thread for a row.
template <typename A>
__global__ void __launch_bounds__(kThreads, 1)
    token_finish_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const LossProblem& p = args.p.student;
  const int64_t row = row_of_thread();
  if (row >= p.rows.count) return;
  TokenRow<A> result{};
  if (!p.ignores(row)) {
    const int64_t label = p.label_in(row, 0, p.classes);
    const A logit = label < 0 ? 0 : Line::of(p.rows, p.logits, row, 0).read<A>(label);
    const auto sums = args.template merged_parts<TokenSums<A>>(row);
    result = finish_token_row(p, row, sums, unscaled(args.student_scaling, logit));
  }
  store(static_cast<TokenRow<A>*>(args.p.stats) + row, result);
}

// Writes the gradient of the logits, which is zero in an ignored row.
template <typename T, typename A = ComputeType<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    token_gradient_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const LossProblem& p = args.p.student;
  const RowSegment segment(p, args.plan);
  if (segment.row >= p.rows.count) return;
  const Line out = args.line(args.p.out, segment);
  if (p.ignores(segment.row)) return out.clear(segment);

  const auto saved = load(static_cast<const TokenRow<A>*>(args.p.stats) + segment.row);
  const auto factors = load(static_cast<const TokenFactors<A>*>(args.p.factor) + segment.row);
  const int64_t label = p.label_in(segment.row, 0, p.classes);
  const TokenGradient<A> gradient(saved, factors, label, p.classes);
  const int label_index = static_cast<int>(label - segment.begin);
  const int top_index = static_cast<int>(saved.argmax) - static_cast<int>(segment.begin);
  const Scaling<A>& scaling = args.student_scaling;
  Walk<T, 1, true>{args.student(segment), {}, out}.run(segment, [&](auto& batch) {
#pragma unroll
    for (int i = 0; i < batch.kCount; ++i) {
      const A below = clamp_depth<A>((batch.first[i] - saved.max) * scaling.gain);
      A for_z = gradient.of(below, exp_nonpositive(below));
      if (batch.index[i] == label_index) for_z += gradient.on_label;
      if (batch.index[i] == top_index) for_z = gradient.at_top;
      batch.first[i] = for_z * scaling.derivative(batch.first[i]);
    }
  });
}

}  // namespace

int64_t token_scratch_bytes(const TokenProblem& p) {
  const bool is_double = p.student.logits.dtype == DType::kFloat64;
  const int64_t bytes_per_part = is_double ? sizeof(TokenSums<double>) : sizeof(TokenSums<float>);
  return plan_for_sums(p).parts * p.student.rows.count * bytes_per_part;
}

void token_stats(DeviceStream stream, const TokenProblem& p, void* scratch) {
  const DeviceGuard guard(stream.device);
  with_type(p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<ComputeType<T>> args(p, plan_for_sums(p), scratch);
    launch(token_sums_kernel<T>, args.plan.blocks(p.student), stream.handle, args);
    launch(token_finish_kernel<ComputeType<T>>, ceil_div(p.student.rows.count, kThreads),
           stream.handle, args);
  });
}

void token_gradient(DeviceStream stream, const TokenProblem& p) {
  const DeviceGuard guard(stream.device);
  with_type(p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<ComputeType<T>> args(p, plan_for_gradient(p), nullptr);
    launch(token_gradient_kernel<T>, args.plan.blocks(p.student), stream.handle, args);
  });
}

}  // namespace pydevsync::cuda
