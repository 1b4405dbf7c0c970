// The statistics of each token from a single read of the logits, and their gradient.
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
PDS_DEVICE void add_batch(TokenSums<A>& sums, const Values& batch, A share_of_row) {
  const A earlier_pivot = pivot_of(sums.max);
  A lower[Values::kCount], mean = 0;
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
    const A value = batch.first[i];
    const bool leads = value > sums.max;
    lower[i] = leads ? sums.max : value;
    sums.top = leads ? batch.index[i] : sums.top;
    sums.max = fmax(sums.max, value);
    if (batch.has(i)) mean = fma(value, share_of_row, mean);
  }
  const A pivot = pivot_of(sums.max);
  A rest = 0, squares = 0, depth = 0;
#pragma unroll
  for (int i = 0; i < Values::kCount; ++i) {
    const A below = (lower[i] - pivot) * sums.gain;
    const A share = exp_nonpositive(below);
    rest += share;
    squares = fma(share, share, squares);
    depth = fma(share, fmax(below, -kDeepest<A>), depth);
  }
  const A fall = not_too_deep<A>((earlier_pivot - pivot) * sums.gain);
  const A share = exp_nonpositive(fall);
  sums.depth = fma(share, fma(sums.rest, fall, sums.depth), depth);
  sums.rest = fma(share, sums.rest, rest);
  sums.squares = fma(share * share, sums.squares, squares);
  sums.mean += mean;
}

template <typename T, typename A = Wide<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    token_sums_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const RowShare share(args.p.student, args.plan);
  const A share_of_row = 1 / static_cast<A>(args.p.student.classes);
  // The single elements lie on both sides of the packs, so they have sums of their own.
  auto of_packs = TokenSums<A>::empty(args.student_scaling.gain), of_singles = of_packs;
  if (args.counts(share.row)) {
    Walk<T, 1, false>{args.student(share)}.run(share, [&](auto& batch) {
      add_batch(batch.kPacked ? of_packs : of_singles, batch, share_of_row);
    });
  }
  of_packs.merge(of_singles);
  if (of_packs.top != INT32_MAX) of_packs.top += static_cast<int>(share.begin);
  args.store_part(share, of_packs);
}

template <typename A>
__global__ void __launch_bounds__(kThreads, 1)
    token_finish_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const LossProblem& p = args.p.student;
  const int64_t row = own_row();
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

template <typename T, typename A = Wide<T>>
__global__ void __launch_bounds__(kThreads, kResidentTokenBlocks<T>)
    token_gradient_kernel(const __grid_constant__ TokenLaunch<A> args) {
  const LossProblem& p = args.p.student;
  const RowShare share(p, args.plan);
  if (share.row >= p.rows.count) return;
  const Line out = args.line(args.p.out, share);
  if (p.ignores(share.row)) return out.clear(share);

  const auto saved = load(static_cast<const TokenRow<A>*>(args.p.stats) + share.row);
  const auto factors = load(static_cast<const TokenFactors<A>*>(args.p.factor) + share.row);
  const int64_t label = p.label_in(share.row, 0, p.classes);
  const TokenGradient<A> gradient(saved, factors, label, p.classes);
  const int own_label = static_cast<int>(label - share.begin);
  const int own_top = static_cast<int>(saved.argmax) - static_cast<int>(share.begin);
  const Scaling<A>& scaling = args.student_scaling;
  Walk<T, 1, true>{args.student(share), {}, out}.run(share, [&](auto& batch) {
#pragma unroll
    for (int i = 0; i < batch.kCount; ++i) {
      const A below = not_too_deep<A>((batch.first[i] - saved.max) * scaling.gain);
      A for_z = gradient.of(below, exp_nonpositive(below));
      if (batch.index[i] == own_label) for_z += gradient.on_label;
      if (batch.index[i] == own_top) for_z = gradient.at_top;
      batch.first[i] = for_z * scaling.derivative(batch.first[i]);
    }
  });
}

}  // namespace

int64_t token_scratch_bytes(const TokenProblem& p) {
  const bool is_double = p.student.logits.dtype == DType::kFloat64;
  const int64_t each = is_double ? sizeof(TokenSums<double>) : sizeof(TokenSums<float>);
  return plan_for_sums(p).parts * p.student.rows.count * each;
}

void token_stats(Place place, const TokenProblem& p, void* scratch) {
  const DeviceGuard guard(place.device);
  with_type(p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<Wide<T>> args(p, plan_for_sums(p), scratch);
    launch(token_sums_kernel<T>, args.plan.blocks(p.student), place.stream, args);
    launch(token_finish_kernel<Wide<T>>, ceil_div(p.student.rows.count, kThreads), place.stream,
           args);
  });
}

void token_gradient(Place place, const TokenProblem& p) {
  const DeviceGuard guard(place.device);
  with_type(p.student.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const TokenLaunch<Wide<T>> args(p, plan_for_gradient(p), nullptr);
    launch(token_gradient_kernel<T>, args.plan.blocks(p.student), place.stream, args);
  });
}

}  // namespace pydevsync::cuda
