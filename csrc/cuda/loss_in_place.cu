// Computes the loss and its gradient from one read of the logits, and scales that gradient later.
//
// One block takes one row. While it takes the statistics it keeps the row in shared memory, and
// then writes the gradient over the row. What does not fit is the row's end, which is read again
// first, while L2 still has it: for 128,256 classes of bf16 on an H100, a tenth of the row.
//
// Cost: one read and one write of the logits' size. An ignored row is only written.
#include "cuda/loss.h"
#include "cuda/loss_elements.h"
#include "cuda/loss_rows.h"

namespace pydevsync::cuda {
namespace {

// Each thread keeps this many loads in flight.
constexpr int kUnroll = 4;
// A multiprocessor runs this many threads, in one, two or four blocks. Each then has 64 registers.
constexpr int kResidentThreads = 1024;
// Each block needs this much for its static shared memory, and the 1 KiB that the driver takes.
constexpr int kReservedSharedBytes = 2048;
// A shorter row would leave threads idle, and the other kernels find it in L2 anyway.
constexpr int64_t kShortestRowBytes = 16 * kThreads;

struct OverwriteArgs {
  GradientProblem g;
  LossFactors<float> factors;
  RowStats<float>* stats;
  int threads;
  int kept_packs;  // those before this one wait in shared memory
};

// Merges the statistics of a block's threads. Every thread of the block must call it, once per
// kernel, and gets the result.
PDS_DEVICE RowStats<float> merge_over_block(RowStats<float> stats, int threads) {
  __shared__ RowStats<float> of_warp[kResidentThreads / 32];
  const int lane = threadIdx.x % 32;
  stats = merge_over_warp(stats, 32);
  if (lane == 0) of_warp[threadIdx.x / 32] = stats;
  // Else a slot is read before it is written, and the label's logit overwritten before it is read.
  __syncthreads();
  return merge_over_warp(lane < threads / 32 ? of_warp[lane] : RowStats<float>::empty(), 32);
}

// Writes the statistics of the block's row, and then its gradient over it. A pack belongs to one
// thread in both passes, so its slot in shared memory needs no barrier.
template <typename T, Variant kVariant>
__global__ void __launch_bounds__(kResidentThreads)
    overwrite_kernel(const __grid_constant__ OverwriteArgs args) {
  const LossProblem& p = args.g.loss;
  const int64_t row = blockIdx.x;
  const int thread = threadIdx.x;
  const int threads = args.threads;
  T* x = static_cast<T*>(p.logits.data) + offset_of(p.rows, p.logits, row);
  const PackedRun<T> run(x, 1, static_cast<int>(p.classes));
  const int packs = (run.tail - run.head) / kPack<T>;
  const int single = run.single(thread);
  const auto first_of = [&](int pack) { return run.head + pack * kPack<T>; };

  auto stats = RowStats<float>::empty();
  if (p.ignores(row)) {
    for (int pack = thread; pack < packs; pack += threads) store_pack(x + first_of(pack), {});
    if (single < run.size) store(x + single, T{});
    if (thread == 0) store(args.stats + row, stats);
    return;
  }

  const Elements<T, kVariant> elements(p, args.factors, row, 0);
  const int label = static_cast<int>(p.label_in(row, 0, p.classes));
  const T label_logit = label >= 0 ? load(x + label) : T{};
  const T single_logit[] = {single < run.size ? load(x + single) : T{}};
  for (int first = thread; first < packs; first += kUnroll * threads) {
    Pack<T> values[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (first + u * threads < packs) values[u] = load_pack(x + first_of(first + u * threads));
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int pack = first + u * threads;
      if (pack >= packs) break;
      if (pack < args.kept_packs) store_shared(pack, values[u]);
      elements.add(stats, values[u].at, first_of(pack), 1);
    }
  }
  if (single < run.size) elements.add(stats, single_logit, single, 0);
  stats = merge_over_block(stats, threads);
  if (label >= 0) elements.add_label(stats, label, label_logit);
  if (thread == 0) store(args.stats + row, stats);

  const RowGradient<T, kVariant> gradient(elements, p.saved_row_of(row, stats),
                                          args.g.factor_of<float>(row));
  // Go backward from this thread's last pack, which is negative if it has none.
  const int last = thread + ((packs - 1 - thread) & -threads);
  for (int first = last; first >= 0; first -= kUnroll * threads) {
    Pack<T> values[kUnroll];
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int pack = first - u * threads;
      if (pack >= args.kept_packs) {
        values[u] = load_pack(x + first_of(pack));
      } else if (pack >= 0) {
        values[u] = load_shared<Pack<T>>(pack);
      }
    }
#pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      const int pack = first - u * threads;
      if (pack < 0) break;
      store_pack(x + first_of(pack), gradient.of_pack(values[u], first_of(pack)));
    }
  }
  if (single < run.size) store(x + single, gradient.of(single_logit[0], single));
  if (label >= 0 && run.thread_of(label, threads) == thread) {
    store(x + label, gradient.of_label(label_logit, label));
  }
}

struct ScaleArgs {
  ScaleProblem p;
  int parts;  // of a row
  int span;   // of a part, a whole number of packs
  int blocks;
};

// Multiplies rows in place, as ScaleProblem describes.
template <typename T, typename A = ComputeType<T>>
__global__ void __launch_bounds__(kThreads) scale_kernel(const __grid_constant__ ScaleArgs args) {
  const ScaleProblem& p = args.p;
  const A factor = load(static_cast<const A*>(p.factor));
  if (factor == 1) return;
  const auto scaled = [&](T value) {
    return widen(value) == 0 ? value : narrow<T>(widen(value) * factor);
  };
  const int64_t step = p.values.step;
  for (int64_t task = blockIdx.x; task < p.rows.count * args.parts; task += args.blocks) {
    const int64_t begin = task % args.parts * args.span;
    T* values = static_cast<T*>(p.values.data) + offset_of(p.rows, p.values, task / args.parts) +
                begin * step;
    const PackedRun<T> run(values, step, lesser<int64_t>(args.span, p.size - begin));
    for (int c = run.head + threadIdx.x * kPack<T>; c < run.tail; c += kThreads * kPack<T>) {
      Pack<T> pack = load_pack(values + c);
#pragma unroll
      for (int i = 0; i < kPack<T>; ++i) pack.at[i] = scaled(pack.at[i]);
      store_pack(values + c, pack);
    }
#pragma unroll 1
    for (int index = threadIdx.x; index < run.singles(); index += kThreads) {
      T* value = values + run.single(index) * step;
      store(value, scaled(load(value)));
    }
  }
}

// Returns the block size of overwrite_kernel. It depends on the row alone, so that the order of the
// sums is the same on every GPU. On an H100, a row of either of the smaller blocks fits in that
// block's part of the shared memory.
int threads_for(int64_t row_bytes) {
  if (row_bytes <= 54 << 10) return kResidentThreads / 4;
  return row_bytes <= 110 << 10 ? kResidentThreads / 2 : kResidentThreads;
}

}  // namespace

bool reads_once(const LossProblem& p) {
  const int bytes = size_of(p.logits.dtype);
  const bool fits = p.classes * bytes >= kShortestRowBytes && p.classes <= 1 << 30;
  return fits && bytes < 8 && p.logits.step == 1 && variant_of(p) != Variant::kGeneral;
}

void stats_and_gradient(DeviceStream stream, const GradientProblem& g, void* stats) {
  const DeviceGuard guard(stream.device);
  const LossProblem& p = g.loss;
  int limit = 0;
  check(get_shared_limit(&limit, stream.device), "asking for the size of shared memory");
  const int64_t row_bytes = p.classes * size_of(p.logits.dtype);
  const int threads = threads_for(row_bytes);
  const int available_bytes = limit / (kResidentThreads / threads) - kReservedSharedBytes;
  const int kept_packs = static_cast<int>(lesser<int64_t>(row_bytes, available_bytes) / 16);
  const OverwriteArgs args{g, LossFactors<float>(p), static_cast<RowStats<float>*>(stats), threads,
                           kept_packs};
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (sizeof(T) < 8) {
      const auto kernel = variant_of(p) == Variant::kUncapped
                              ? overwrite_kernel<T, Variant::kUncapped>
                              : overwrite_kernel<T, Variant::kCapped>;
      // Always the same figure, since another thread may be about to launch with a longer row.
      check(allow_shared_bytes(kernel, limit - kReservedSharedBytes), "asking for shared memory");
      launch(kernel, p.rows.count, stream.handle, args, {threads, 16 * kept_packs});
    }
  });
}

// The blocks are few, and each takes many parts, because most launches find a factor of 1.
void scale(DeviceStream stream, const ScaleProblem& p) {
  const DeviceGuard guard(stream.device);
  constexpr int kSpan = 1 << 15;
  constexpr int kMaxBlocks = 4096;
  const int parts = static_cast<int>(ceil_div(p.size, kSpan));
  const int blocks = static_cast<int>(lesser<int64_t>(p.rows.count * parts, kMaxBlocks));
  with_type(p.values.dtype, [&](auto type) {
    launch(scale_kernel<decltype(type)>, blocks, stream.handle, ScaleArgs{p, parts, kSpan, blocks});
  });
}

}  // namespace pydevsync::cuda
