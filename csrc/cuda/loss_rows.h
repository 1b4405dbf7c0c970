// Divides rows among the threads of the loss kernels.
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

// Returns a plan in which a thread gets about `packs` packs of a row, or more if that would make
// over `max_parts` parts. Rows are not split further once there are `target_blocks` blocks.
inline RowPlan plan_rows(const LossProblem& p, int packs, int64_t target_blocks,
                         int64_t max_parts) {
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
      lesser(ceil_div(target_blocks, greater<int64_t>(1, plan.blocks(p))), max_parts);
  // Within a span, 32 bits index the classes.
  const int64_t rounds = lesser(ceil_div(p.classes, parts * round), (int64_t{1} << 30) / round);
  plan.span = static_cast<int>(greater<int64_t>(1, rounds) * round);
  plan.parts = static_cast<int>(greater<int64_t>(1, ceil_div(p.classes, plan.span)));
  return plan;
}

// Says which classes of which row the calling thread's group takes under a RowPlan.
struct RowSegment {
  int64_t row;    // may lie past the last row
  int64_t begin;  // the group's first class
  int size;       // and how many it takes
  int part;
  int lane;
  int group;

  PDS_DEVICE RowSegment(const LossProblem& p, RowPlan plan) {
    const int64_t band = blockIdx.x / plan.parts;
    row = band * (kThreads >> plan.group_log2) + (threadIdx.x >> plan.group_log2);
    part = blockIdx.x % plan.parts;
    begin = int64_t{part} * plan.span;
    size = static_cast<int>(lesser<int64_t>(plan.span, p.classes - begin));
    group = 1 << plan.group_log2;
    lane = threadIdx.x & (group - 1);
  }
};

// Divides a run of elements into singles up to a 16-byte boundary, then packs, then singles again,
// because an odd vocabulary misaligns most rows. A strided run is all singles.
template <typename T>
struct PackedRun {
  int size;
  int head;  // the first element of the packs
  int tail;  // and the first after them

  PDS_DEVICE PackedRun(const T* data, int64_t step, int size)
      : size(size),
        head(step == 1 ? lesser(to_boundary(data), size) : size),
        tail(head + (size - head) / kPack<T> * kPack<T>) {}

  PDS_DEVICE int singles() const { return head + (size - tail); }
  // Returns the element that is single number `index`. It is past the run if there is no such
  // single.
  PDS_DEVICE int single(int index) const { return index < head ? index : index - head + tail; }

  // Returns which of `group` threads has an element, if they take packs, and singles, in turn.
  PDS_DEVICE int thread_of(int element, int group) const {
    if (element < head) return element & (group - 1);
    if (element >= tail) return (element - tail + head) & (group - 1);
    return (element - head) / kPack<T> & (group - 1);
  }
};

}  // namespace pydevsync::cuda
