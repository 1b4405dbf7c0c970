// The statistics of each row from a single read of the logits, and from them the loss.
//
// Each thread keeps a running RowStats, and its group merges them in a fixed order. No probability
// is stored. An odd vocabulary misaligns most rows, so a share is read as single elements up to a
// 16-byte boundary, then as packs, then as single elements again.
//
// Cost: rows * classes * sizeof(T) bytes read, less the ignored rows.
#include "cuda/loss.h"
#include "cuda/loss_rows.h"

namespace pydevsync::cuda {
namespace {

// Loads in flight per thread.
constexpr int kUnroll = 4;

template <typename A>
struct StatsArgs {
  LossProblem p;
  LossFactors<A> factors;
  RowPlan plan;
  RowStats<A>* out;  // [parts][rows]
};

// Adds kCount logits, of which value(i) is class index(i). The maximum moves once for them all.
template <int kCount, typename A, bool kGeneral, typename Value, typename Index>
PDS_DEVICE void add(RowStats<A>& stats, const Elements<A, kGeneral>& elements, Value value,
                    Index index) {
  A z[kCount], slope, max = stats.max, sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    z[i] = elements.transform(value(i), slope);
    max = fmax(max, z[i]);
  }
  stats.raise_max(max);
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum += exp_nonpositive(z[i] - max);
  stats.sum += sum;
  if (!elements.p.dense()) return;
  RowStats<A> target{max, 0, 0, 0};
#pragma unroll
  for (int i = 0; i < kCount; ++i) target.add_mass(elements.mass(index(i)), z[i]);
  stats.spread += target.spread;
  stats.mass += target.mass;
}

template <typename T, bool kGeneral, typename A = Wide<T>>
PDS_DEVICE RowStats<A> stats_of_share(const StatsArgs<A>& args, const RowShare& share) {
  const LossProblem& p = args.p;
  const Elements<A, kGeneral> elements(p, args.factors, share);
  const int64_t step = p.logits.step;
  const int group = share.group;
  const T* x = static_cast<const T*>(p.logits.data) + offset_of(p.rows, p.logits, share.row) +
               share.begin * step;
  auto stats = RowStats<A>::empty();

  const auto add_singly = [&](int begin, int end) {
    int c = begin + share.lane;
    for (; c + (kUnroll - 1) * group < end; c += kUnroll * group) {
      const auto index = [&](int i) { return c + i * group; };
      add<kUnroll>(stats, elements, [&](int i) { return widen(load(x + index(i) * step)); }, index);
    }
    for (; c < end; c += group) {
      add<1>(
          stats, elements, [&](int) { return widen(load(x + c * step)); }, [&](int) { return c; });
    }
  };

  const int head = step == 1 ? lesser(to_boundary(x), share.size) : share.size;
  const int tail = head + (share.size - head) / kPack<T> * kPack<T>;
  const int stride = group * kPack<T>;
  for (int c = head + share.lane * kPack<T>; c < tail; c += kUnroll * stride) {
    Pack<T> packs[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (c + u * stride < tail) packs[u] = load_pack(x + c + u * stride);
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (c + u * stride >= tail) break;
      add<kPack<T>>(
          stats, elements, [&](int i) { return widen(packs[u].at[i]); },
          [&](int i) { return c + u * stride + i; });
    }
  }
#pragma unroll 1
  for (int end = 0; end < 2; ++end) add_singly(end ? tail : 0, end ? share.size : head);

  const int64_t label = p.label_in(share.row, share.begin, share.begin + share.size);
  if (share.lane == 0 && label >= 0) {
    A slope;
    const A z = elements.transform(widen(load(x + (label - share.begin) * step)), slope);
    stats.raise_max(z);  // so that this thread's term is not negative, and cancels nothing
    stats.add_mass(args.factors.keep * p.weight_of<A>(label), z);
  }
  return stats;
}

template <typename T, bool kGeneral>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<T, kGeneral>)
    stats_kernel(const __grid_constant__ StatsArgs<Wide<T>> args) {
  const RowShare share(args.p, args.plan);
  const bool exists = share.row < args.p.rows.count;
  auto stats = RowStats<Wide<T>>::empty();
  if (exists && !args.p.ignores(share.row)) stats = stats_of_share<T, kGeneral>(args, share);
  stats = merge_over_group(stats, share.group);
  if (exists && share.lane == 0)
    store(args.out + share.part * args.p.rows.count + share.row, stats);
}

struct MergeArgs {
  const void* parts;
  int64_t count;
  int64_t rows;
  void* out;
};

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

template <typename A>
__global__ void __launch_bounds__(kThreads) finish_kernel(const FinishArgs args) {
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

// Up to 1,024 rows, one block is quicker than a second launch.
int finish_blocks(int64_t rows) {
  return rows <= 1024 ? 1 : static_cast<int>(lesser<int64_t>(1024, ceil_div(rows, kThreads)));
}

}  // namespace

int64_t stats_scratch_bytes(const LossProblem& p) {
  const int parts = stats_plan(p).parts;
  const bool wide = p.logits.dtype == DType::kFloat64;
  const int64_t each = wide ? sizeof(RowStats<double>) : sizeof(RowStats<float>);
  return parts > 1 ? parts * p.rows.count * each : 0;
}

void row_stats(Place place, const LossProblem& p, void* stats, void* scratch) {
  const DeviceGuard guard(place.device);
  const RowPlan plan = stats_plan(p);
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    using A = Wide<T>;
    auto* out = static_cast<RowStats<A>*>(plan.parts > 1 ? scratch : stats);
    launch(needs_general_kernel(p) ? stats_kernel<T, true> : stats_kernel<T, false>, plan.blocks(p),
           place.stream, StatsArgs<A>{p, LossFactors<A>(p), plan, out});
    if (plan.parts == 1) return;
    launch(merge_kernel<A>, ceil_div(p.rows.count, kThreads), place.stream,
           MergeArgs{scratch, plan.parts, p.rows.count, stats});
  });
}

int64_t finish_scratch_bytes(int64_t rows) {
  return finish_blocks(rows) > 1 ? finish_blocks(rows) * sizeof(Totals) : 0;
}

void finish_rows(Place place, const FinishProblem& p, void* scratch) {
  const DeviceGuard guard(place.device);
  const FinishArgs args{p, static_cast<Totals*>(scratch), finish_blocks(p.rows)};
  const bool wide = p.dtype == DType::kFloat64;
  launch(wide ? finish_kernel<double> : finish_kernel<float>, args.blocks, place.stream, args);
  if (args.blocks > 1)
    launch(wide ? total_kernel<double> : total_kernel<float>, 1, place.stream, args);
}

}  // namespace pydevsync::cuda
