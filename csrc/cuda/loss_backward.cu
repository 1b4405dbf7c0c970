// Rebuilds the gradient of the logits from the three numbers saved for each row.
//
// Every element is read and then written by one thread, the label's included, so writing over the
// logits has no race. Packs follow the alignment of the output; logits that are aligned otherwise
// (a slice of a wider tensor) are loaded singly and still stored as packs.
//
// Cost: one read and one write of the logits' size. An ignored row is only written.
#include "cuda/loss.h"
#include "cuda/loss_elements.h"
#include "cuda/loss_rows.h"

namespace pydevsync::cuda {
namespace {

// Each thread keeps this many loads in flight.
constexpr int kUnroll = 4;

template <typename A>
struct GradientArgs {
  GradientProblem g;
  LossFactors<A> factors;
  RowPlan plan;
};

// Writes the gradient of each thread group's segment of a row: first the packs, then the single
// elements, and last the label's entry.
template <typename T, Variant kVariant, typename A = ComputeType<T>>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, kVariant>)
    gradient_kernel(const __grid_constant__ GradientArgs<A> args) {
  const GradientProblem& g = args.g;
  const LossProblem& p = g.loss;
  const RowSegment segment(p, args.plan);
  if (segment.row >= p.rows.count) return;
  const Elements<T, kVariant> elements(p, args.factors, segment.row, segment.begin);
  const int64_t step = p.logits.step;
  const int64_t out_step = g.out.step;
  const T* x = static_cast<const T*>(p.logits.data) + offset_of(p.rows, p.logits, segment.row) +
               segment.begin * step;
  T* out = static_cast<T*>(g.out.data) + offset_of(p.rows, g.out, segment.row) +
           segment.begin * out_step;

  const bool is_active = !p.ignores(segment.row);
  const SavedRow<A> saved = static_cast<const SavedRow<A>*>(g.saved)[segment.row];
  const RowGradient<T, kVariant> gradient(elements, saved, g.factor_of<A>(segment.row));
  const PackedRun<T> run(out, out_step, segment.size);

  // The thread that will write the label's entry puts it right at the end.
  const int64_t label = p.label_in(segment.row, segment.begin, segment.begin + segment.size);
  const int label_index = label < 0 ? 0 : static_cast<int>(label - segment.begin);
  const bool has_label =
      is_active && label >= 0 && run.thread_of(label_index, segment.group) == segment.lane;
  const T label_logit = has_label ? load(x + label_index * step) : T{};

  const int tail = run.tail;
  const int stride = segment.group * kPack<T>;
  int c = run.head + segment.lane * kPack<T>;
  const auto finish_pack = [&](Pack<T> pack, int first) {
    store_pack(out + first, gradient.of_pack(pack, first));
  };
  if (!is_active) {
    for (; c < tail; c += stride) store_pack(out + c, Pack<T>{});
  } else if (step == 1 && to_boundary(x) == to_boundary(out)) {
    for (; c < tail; c += kUnroll * stride) {
      Pack<T> packs[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (c + u * stride < tail) packs[u] = load_pack(x + c + u * stride);
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (c + u * stride < tail) finish_pack(packs[u], c + u * stride);
      }
    }
  } else {
#pragma unroll 1
    for (; c < tail; c += stride) {
      Pack<T> pack;
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) pack.at[i] = load(x + (c + i) * step);
      finish_pack(pack, c);
    }
  }

  // The elements before and after the packs, which is all of them if the output is strided.
#pragma unroll 1
  for (int first = segment.lane; first < run.singles(); first += kUnroll * segment.group) {
    T logits[kUnroll];
    int index[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      index[u] = run.single(first + u * segment.group);
      if (is_active && index[u] < segment.size) logits[u] = load(x + index[u] * step);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (index[u] >= segment.size) break;
      store(out + index[u] * out_step, is_active ? gradient.of(logits[u], index[u]) : T{});
    }
  }
  if (has_label) store(out + label_index * out_step, gradient.of_label(label_logit, label));
}

}  // namespace

void row_gradient(DeviceStream stream, const GradientProblem& g) {
  const DeviceGuard guard(stream.device);
  // Nothing is merged here, so rows are split freely, and the last wave of blocks is short.
  const RowPlan plan = plan_rows(g.loss, 2 * kUnroll, int64_t{1} << 20, 1024);
  with_type(g.out.dtype, [&](auto type) {
    using T = decltype(type);
    with_variant<T>(g.loss, [&](auto variant) {
      launch(gradient_kernel<T, decltype(variant)::value>, plan.blocks(g.loss), stream.handle,
             GradientArgs<ComputeType<T>>{g, LossFactors<ComputeType<T>>(g.loss), plan});
    });
  });
}

}  // namespace pydevsync::cuda
