// How the loss kernels share rows among threads, and the formulas for one element.
#pragma once

#include "common/loss.h"
#include "cuda/block.h"

namespace pydevsync::cuda {

// A group of threads takes `span` classes of one row, so short rows share a block, and a long
// row is spread over `parts` blocks.
struct RowPlan {
  int group_log2;
  int parts;
  int span;  // a whole number of packs, so all parts of a row are aligned alike

  int64_t blocks(const LossProblem& p) const {
    return ceil_div(p.rows.count, kThreads >> group_log2) * parts;
  }
};

// A thread gets about `packs` packs of a row, and more if that would make over `most_parts` parts.
// `wanted_blocks` is the number past which rows are not split further.
inline RowPlan plan_rows(const LossProblem& p, int packs, int64_t wanted_blocks,
                         int64_t most_parts) {
  const int64_t pack = 16 / size_of(p.logits.dtype);
  RowPlan plan{0, 1, 0};
  // Where neighbouring rows are nearer than neighbouring classes, as in (N, C, H, W), a thread
  // for each row is what makes a warp's accesses adjacent.
  if (p.logits.step == 1 || p.logits.strides[0] >= p.logits.step || p.rows.sizes[0] < 8) {
    while ((1 << plan.group_log2) < kThreads && (8 * pack << plan.group_log2) < p.classes) {
      ++plan.group_log2;
    }
  }
  const int64_t round = packs * pack << plan.group_log2;
  const int64_t parts =
      lesser(ceil_div(wanted_blocks, greater<int64_t>(1, plan.blocks(p))), most_parts);
  // Within a span, 32 bits index the classes.
  const int64_t rounds = lesser(ceil_div(p.classes, parts * round), (int64_t{1} << 30) / round);
  plan.span = static_cast<int>(greater<int64_t>(1, rounds) * round);
  plan.parts = static_cast<int>(greater<int64_t>(1, ceil_div(p.classes, plan.span)));
  return plan;
}

// Blocks that must fit on a multiprocessor together. Three keep 48 KiB of loads in flight there,
// and leave registers enough that nothing spills.
template <typename T, bool kGeneral>
constexpr int kResidentBlocks = kGeneral || sizeof(T) == 8 ? 2 : 3;

// One thread's place in a RowPlan.
struct RowShare {
  int64_t row;    // may lie past the last row
  int64_t begin;  // the group's first class
  int size;       // and how many it takes
  int part;
  int lane;
  int group;

  PDS_DEVICE RowShare(const LossProblem& p, RowPlan plan) {
    const int64_t band = blockIdx.x / plan.parts;
    row = band * (kThreads >> plan.group_log2) + (threadIdx.x >> plan.group_log2);
    part = blockIdx.x % plan.parts;
    begin = int64_t{part} * plan.span;
    size = static_cast<int>(lesser<int64_t>(plan.span, p.classes - begin));
    group = 1 << plan.group_log2;
    lane = threadIdx.x & (group - 1);
  }
};

PDS_DEVICE double exp_nonpositive(double x) { return exp(x); }
PDS_DEVICE float tanh_of(float x) { return tanhf(x); }
PDS_DEVICE double tanh_of(double x) { return tanh(x); }

// What the options make of the elements of one share. Without kGeneral there is no scale, no soft
// cap, and the same mass on every class but the label; that keeps the usual kernel small.
template <typename A, bool kGeneral>
struct Elements {
  const LossProblem& p;
  const LossFactors<A>& factors;
  int64_t begin;
  int64_t soft_offset;

  PDS_DEVICE Elements(const LossProblem& p, const LossFactors<A>& factors, const RowShare& share)
      : p(p),
        factors(factors),
        begin(share.begin),
        soft_offset(kGeneral && p.soft.data ? offset_of(p.rows, p.soft, share.row) : 0) {}

  // z, and dz / dx in `slope`.
  PDS_DEVICE A transform(A x, A& slope) const {
    slope = kGeneral ? factors.scale : 1;
    if (!kGeneral) return x;
    if (factors.softcap == 0) return rounded_product(x, factors.scale);
    const A tanh = tanh_of(x * factors.slope);
    slope *= 1 - tanh * tanh;
    return rounded_product(tanh, factors.softcap);
  }

  // The mass on class `index` of the share, leaving out a label's own.
  PDS_DEVICE A mass(int index) const {
    if (!kGeneral || !p.dense()) return factors.floor;
    const A soft = p.soft.data ? soft_target(soft_offset + (begin + index) * p.soft.step) : 0;
    return (factors.keep * soft + factors.floor) * p.weight_of<A>(begin + index);
  }

  PDS_DEVICE A soft_target(int64_t offset) const {
    const void* data = p.soft.data;
    const DType dtype = p.soft.dtype;
    if (dtype == DType::kBFloat16) return widen(load(static_cast<const BFloat16*>(data) + offset));
    if (dtype == DType::kFloat16) return widen(load(static_cast<const Float16*>(data) + offset));
    if (dtype == DType::kFloat32) return load(static_cast<const float*>(data) + offset);
    return load(static_cast<const A*>(data) + offset);  // float64 comes only with such logits
  }
};

inline bool needs_general_kernel(const LossProblem& p) {
  return p.transforms() || p.soft.data || (p.weight && p.smoothing != 0);
}

}  // namespace pydevsync::cuda
