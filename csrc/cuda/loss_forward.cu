// Computes the statistics of each row from a single read of the logits, and from them the loss.
//
// Each thread keeps a running RowStats, and its group merges them in a fixed order. No probability
// is stored.
//
// Cost: rows * classes * sizeof(T) bytes read, less the ignored rows.
#include "cuda/loss.h"
#include "cuda/loss_elements.h"
#include "cuda/loss_rows.h"

namespace pydevsync::cuda {
namespace {

// Each thread keeps this many loads in flight.
constexpr int kUnroll = 4;

template <typename A>
struct StatsArgs {
  LossProblem p;
  LossFactors<A> factors;
  RowPlan plan;
  RowStats<A>* out;  // [parts][rows]
};

// Returns the statistics of this thread's classes, without the label's mass.
template <typename T, Variant kVariant, typename A = ComputeType<T>>
PDS_DEVICE RowStats<A> stats_of_segment(const Elements<T, kVariant>& elements, const T* x,
                                        const RowSegment& segment) {
  const int64_t step = elements.p.logits.step;
  const int group = segment.group;
  auto stats = RowStats<A>::empty();

  const auto add_singly = [&](int begin, int end) {
    int c = begin + segment.lane;
    for (; c + (kUnroll - 1) * group < end; c += kUnroll * group) {
      T logits[kUnroll];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) logits[u] = load(x + (c + u * group) * step);
      elements.add(stats, logits, c, group);
    }
    for (; c < end; c += group) {
      const T logits[] = {load(x + c * step)};
      elements.add(stats, logits, c, 0);
    }
  };

  const PackedRun<T> run(x, step, segment.size);
  const int stride = group * kPack<T>;
  for (int c = run.head + segment.lane * kPack<T>; c < run.tail; c += kUnroll * stride) {
    Pack<T> packs[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (c + u * stride < run.tail) packs[u] = load_pack(x + c + u * stride);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (c + u * stride >= run.tail) break;
      elements.add(stats, packs[u].at, c + u * stride, 1);
    }
  }
  // Add the elements before the packs (side 0), and then those after them (side 1).
#pragma unroll 1
  for (int side = 0; side < 2; ++side) add_singly(side ? run.tail : 0, side ? run.size : run.head);
  return stats;
}

// Writes the RowStats of each part of each row.
template <typename T, Variant kVariant>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, kVariant>)
    stats_kernel(const __grid_constant__ StatsArgs<ComputeType<T>> args) {
  const LossProblem& p = args.p;
  const RowSegment segment(p, args.plan);
  const bool exists = segment.row < p.rows.count;
  const Elements<T, kVariant> elements(p, args.factors, segment.row, segment.begin);
  auto stats = RowStats<ComputeType<T>>::empty();
  int64_t label = -1;
  T label_logit{};
  if (exists && !p.ignores(segment.row)) {
    const T* x = static_cast<const T*>(p.logits.data) + offset_of(p.rows, p.logits, segment.row);
    label = p.label_in(segment.row, segment.begin, segment.begin + segment.size);
    if (label >= 0 && segment.lane == 0) label_logit = load(x + label * p.logits.step);
    stats = stats_of_segment(elements, x + segment.begin * p.logits.step, segment);
  }
  stats = merge_over_group(stats, segment.group);
  if (!exists || segment.lane != 0) return;
  if (label >= 0) elements.add_label(stats, label, label_logit);
  store(args.out + segment.part * p.rows.count + segment.row, stats);
}

struct MergeArgs {
  const void* parts;
  int64_t count;
  int64_t rows;
  void* out;
};

// Merges the parts of each row, with one thread for a row.
template <typename A>
__global__ void __launch_bounds__(kThreads) merge_kernel(const MergeArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (row >= args.rows) return;
  store(static_cast<RowStats<A>*>(args.out) + row,
        merge_parts<A>(args.parts, args.count, args.rows, row));
}

struct FinishArgs {
  FinishProblem p;
  Totals* of_block;
  int blocks;
};

// Finishes every row, and sums the losses within each block. A lone block also stores the result.
// Without the second bound, ptxas spills in float64 to fit three blocks on a multiprocessor.
template <typename A>
__global__ void __launch_bounds__(kThreads, 2) finish_kernel(const FinishArgs args) {
  Totals totals{};
  for (int64_t row = int64_t{blockIdx.x} * kThreads + threadIdx.x; row < args.p.rows;
       row += int64_t{args.blocks} * kThreads) {
    totals.merge(finish_row<A>(args.p, row));
  }
  totals = merge_over_group(totals, kThreads);
  if (threadIdx.x != 0) return;
  if (args.blocks == 1) {
    store_totals<A>(args.p, totals);
  } else {
    args.of_block[blockIdx.x] = totals;
  }
}

// Sums the blocks' totals in a single block, and stores the result.
template <typename A>
__global__ void __launch_bounds__(kThreads) total_kernel(const FinishArgs args) {
  Totals totals{};
  for (int block = threadIdx.x; block < args.blocks; block += kThreads) {
    totals.merge(args.of_block[block]);
  }
  totals = merge_over_group(totals, kThreads);
  if (threadIdx.x == 0) store_totals<A>(args.p, totals);
}

// Rows are split only until there are blocks enough to fill a large GPU. The figure is fixed, not
// asked of the device, so that the order of the sums is the same on every GPU.
RowPlan stats_plan(const LossProblem& p) { return plan_rows(p, kUnroll, 1024, 64); }

// Returns the number of blocks for finish_kernel. Up to 1,024 rows, one block is quicker than a
// second launch.
int finish_blocks(int64_t rows) {
  return rows <= 1024 ? 1 : static_cast<int>(lesser<int64_t>(1024, ceil_div(rows, kThreads)));
}

}  // namespace

int64_t stats_scratch_bytes(const LossProblem& p) {
  const int parts = stats_plan(p).parts;
  const bool is_double = p.logits.dtype == DType::kFloat64;
  const int64_t bytes_per_part = is_double ? sizeof(RowStats<double>) : sizeof(RowStats<float>);
  return parts > 1 ? parts * p.rows.count * bytes_per_part : 0;
}

void row_stats(DeviceStream stream, const LossProblem& p, void* stats, void* scratch) {
  const DeviceGuard guard(stream.device);
  const RowPlan plan = stats_plan(p);
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    using A = ComputeType<T>;
    auto* out = static_cast<RowStats<A>*>(plan.parts > 1 ? scratch : stats);
    with_variant<T>(p, [&](auto variant) {
      launch(stats_kernel<T, decltype(variant)::value>, plan.blocks(p), stream.handle,
             StatsArgs<A>{p, LossFactors<A>(p), plan, out});
    });
    if (plan.parts == 1) return;
    launch(merge_kernel<A>, ceil_div(p.rows.count, kThreads), stream.handle,
           MergeArgs{scratch, plan.parts, p.rows.count, stats});
  });
}

int64_t finish_scratch_bytes(int64_t rows) {
  return finish_blocks(rows) > 1 ? finish_blocks(rows) * sizeof(Totals) : 0;
}

void finish_rows(DeviceStream stream, const FinishProblem& p, void* scratch) {
  const DeviceGuard guard(stream.device);
  const FinishArgs args{p, static_cast<Totals*>(scratch), finish_blocks(p.rows)};
  const bool is_double = p.dtype == DType::kFloat64;
  launch(is_double ? finish_kernel<double> : finish_kernel<float>, args.blocks, stream.handle,
         args);
  if (args.blocks > 1) {
    launch(is_double ? total_kernel<double> : total_kernel<float>, 1, stream.handle, args);
  }
}

}  // namespace pydevsync::cuda
