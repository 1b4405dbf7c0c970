// Walks along a row for the kernels of the token statistics and the divergences.
//
// Operands with the same layout move in 16-byte packs. Any others move singly, with neighbouring
// threads on neighbouring classes. Each element is read and then written by one thread, so a
// gradient may go over the logits.
#pragma once

#include "common/tokens.h"
#include "cuda/loss_elements.h"
#include "cuda/loss_rows.h"

namespace pydevsync::cuda {

// Returns the unscaled value of a logit, which Scaling defines.
template <typename A>
PDS_DEVICE A unscaled(const Scaling<A>& scaling, A logit) {
  const A sloped = logit * scaling.slope;
  return scaling.is_capped ? tanh_of(sloped) : sloped;
}

// Points to a thread group's segment of one row, in an operand whose type is known only at run
// time.
struct Line {
  char* data;  // null for an absent operand
  int64_t step;
  DType dtype;

  static PDS_DEVICE Line of(const Rows& rows, const View& view, int64_t row, int64_t begin) {
    const int64_t offset = offset_of(rows, view, row) + begin * view.step;
    return {static_cast<char*>(view.data) + offset * size_of(view.dtype), view.step, view.dtype};
  }

  template <typename T>
  PDS_DEVICE T* at(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * step;
  }

  // Returns whether `count` elements from `index` on can move in one access.
  PDS_DEVICE bool has_pack_at(int index, int count) const {
    const int bytes = size_of(dtype);
    return step == 1 && (reinterpret_cast<uintptr_t>(data) / bytes + index) % count == 0;
  }

  // Loads one element. Float64 comes only with other operands of that type.
  template <typename A>
  PDS_DEVICE A read(int64_t index) const {
    if (sizeof(A) == 4 && dtype == DType::kBFloat16) return widen(load(at<BFloat16>(index)));
    if (sizeof(A) == 4 && dtype == DType::kFloat16) return widen(load(at<Float16>(index)));
    return load(at<A>(index));
  }

  template <typename A>
  PDS_DEVICE void write(int index, A value) const {
    if constexpr (sizeof(A) == 4) {
      if (dtype == DType::kBFloat16) return store(at<BFloat16>(index), narrow<BFloat16>(value));
      if (dtype == DType::kFloat16) return store(at<Float16>(index), narrow<Float16>(value));
    }
    store(at<A>(index), value);
  }

  // Rounds adjacent values to T, and stores them in one access.
  template <typename T, int kCount>
  PDS_DEVICE void write_pack(int index, const ComputeType<T> (&values)[kCount]) const {
    struct alignas(kCount * sizeof(T)) Narrowed {
      T at[kCount];
    } pack;
#pragma unroll
    for (int i = 0; i < kCount; ++i) pack.at[i] = narrow<T>(values[i]);
    store(reinterpret_cast<Narrowed*>(at<T>(index)), pack);
  }

  // Writes zeros to the segment. Every thread of the group must call it.
  PDS_DEVICE void clear(const RowSegment& segment) const {
    with_width([&](auto word) {
      using Word = decltype(word);
      const PackedRun<Word> run(at<Word>(0), step, segment.size);
      const int stride = segment.group * kPack<Word>;
      for (int c = run.head + segment.lane * kPack<Word>; c < run.tail; c += stride) {
        store_pack(at<Word>(c), Pack<Word>{});
      }
      for (int single = segment.lane; single < run.singles(); single += segment.group) {
        store(at<Word>(run.single(single)), word);
      }
    });
  }

 private:
  // Calls `body` with an unsigned zero of the elements' size.
  template <typename Body>
  PDS_DEVICE void with_width(Body body) const {
    if (dtype == DType::kFloat64) return body(uint64_t{});
    if (dtype == DType::kFloat32) return body(uint32_t{});
    body(uint16_t{});
  }
};

// Holds the unscaled values of the few classes that a thread holds at once. `kIsPack` says that
// they are neighbours, and all exist. If not, one that does not exist holds -inf.
template <typename A, int kSize, bool kIsPack>
struct Batch {
  static constexpr int kCount = kSize;
  static constexpr bool kPacked = kIsPack;

  A first[kCount];  // a kernel that writes puts its results here
  A second[kCount];
  int index[kCount];  // within the segment, in rising order
  int end;            // of the segment

  PDS_DEVICE bool has(int i) const { return kIsPack || index[i] < end; }
};

// Pairs an input's segment with its scale and soft cap.
template <typename A>
struct Input {
  Line line;
  Scaling<A> scaling;

  template <int kCount>
  PDS_DEVICE void unscale(A (&values)[kCount]) const {
    if (scaling.is_identity()) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = unscaled(scaling, values[i]);
  }
};

// Calls a body with each Batch of one thread: first the packs, and then the single elements.
// T is the type of the first input.
template <typename T, int kInputs, bool kWrites>
struct Walk {
  using A = ComputeType<T>;
  // Each thread keeps this many loads in flight for each input.
  static constexpr int kUnroll = 4 / kInputs;
  static constexpr int kSingles = 4;

  Input<A> first;
  Input<A> second;
  Line out;

  template <typename Body>
  PDS_DEVICE void run(const RowSegment& segment, Body body) const {
    const PackedRun<T> run(first.line.template at<T>(0), have_same_layout() ? 1 : 0, segment.size);
    const int stride = segment.group * kPack<T>;
#pragma unroll 1
    for (int c = run.head + segment.lane * kPack<T>; c < run.tail; c += kUnroll * stride) {
      Pack<T> packs[kUnroll][2];
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (c + u * stride >= run.tail) break;
        packs[u][0] = load_pack(reinterpret_cast<const T*>(first.line.data) + c + u * stride);
        if constexpr (kInputs == 2) {
          packs[u][1] = load_pack(reinterpret_cast<const T*>(second.line.data) + c + u * stride);
        }
      }
#pragma unroll
      for (int u = 0; u < kUnroll; ++u) {
        if (c + u * stride >= run.tail) break;
        take_packs(packs[u], c + u * stride, body);
      }
    }
#pragma unroll 1
    for (int single = segment.lane; single < run.singles(); single += kSingles * segment.group) {
      take_singles(run, single, segment.group, body);
    }
  }

 private:
  // Returns whether every operand can move in packs that begin at the same classes.
  PDS_DEVICE bool have_same_layout() const {
    const int head = to_boundary(first.line.template at<T>(0));
    if (first.line.step != 1) return false;
    if (kWrites && !out.has_pack_at(head, kPack<T>)) return false;
    if (kInputs == 1) return true;
    return second.line.dtype == first.line.dtype && second.line.has_pack_at(head, kPack<T>);
  }

  // Calls `body` with one pack of each input, and stores the results if the kernel writes.
  template <typename Body>
  PDS_DEVICE void take_packs(const Pack<T> (&packs)[2], int index, Body& body) const {
    Batch<A, kPack<T>, true> batch;
#pragma unroll
    for (int i = 0; i < kPack<T>; ++i) {
      batch.index[i] = index + i;
      batch.first[i] = widen(packs[0].at[i]);
      if constexpr (kInputs == 2) batch.second[i] = widen(packs[1].at[i]);
    }
    first.unscale(batch.first);
    if constexpr (kInputs == 2) second.unscale(batch.second);
    body(batch);
    if constexpr (kWrites && std::is_same_v<T, float>) {
      if (out.dtype == DType::kBFloat16) return out.write_pack<BFloat16>(index, batch.first);
      if (out.dtype == DType::kFloat16) return out.write_pack<Float16>(index, batch.first);
    }
    if constexpr (kWrites) out.write_pack<T>(index, batch.first);
  }

  // Does the same for up to kSingles single elements, which it loads itself.
  template <typename Body>
  PDS_DEVICE void take_singles(const PackedRun<T>& run, int single, int group, Body& body) const {
    Batch<A, kSingles, false> batch{};
    batch.end = run.size;
#pragma unroll
    for (int i = 0; i < kSingles; ++i) {
      batch.index[i] = run.single(single + i * group);
      if (!batch.has(i)) continue;
      batch.first[i] = widen(load(first.line.template at<T>(batch.index[i])));
      if constexpr (kInputs == 2) batch.second[i] = second.line.template read<A>(batch.index[i]);
    }
    first.unscale(batch.first);
    if constexpr (kInputs == 2) second.unscale(batch.second);
#pragma unroll
    for (int i = 0; i < kSingles; ++i) {
      if (!batch.has(i)) batch.first[i] = batch.second[i] = static_cast<A>(-INFINITY);
    }
    body(batch);
#pragma unroll
    for (int i = 0; i < kSingles; ++i) {
      if (kWrites && batch.has(i)) out.write(batch.index[i], batch.first[i]);
    }
  }
};

// Holds what every kernel of the token statistics and the divergences is given.
template <typename A>
struct TokenLaunch {
  TokenProblem p;
  Scaling<A> student_scaling;
  Scaling<A> teacher_scaling;
  RowPlan plan;
  void* parts;  // sums, as [plan.parts][rows]

  TokenLaunch(const TokenProblem& p, RowPlan plan, void* parts)
      : p(p),
        student_scaling(p.student.scale, p.student.softcap),
        teacher_scaling(p.teacher_scale, p.teacher_softcap),
        plan(plan),
        parts(parts) {}

  // Returns whether the row exists and is not ignored.
  PDS_DEVICE bool is_active(int64_t row) const {
    return row < p.student.rows.count && !p.student.ignores(row);
  }

  PDS_DEVICE Line line(const View& view, const RowSegment& segment) const {
    return Line::of(p.student.rows, view, segment.row, segment.begin);
  }

  PDS_DEVICE Input<A> student(const RowSegment& segment) const {
    return {line(p.student.logits, segment), student_scaling};
  }

  PDS_DEVICE Input<A> teacher(const RowSegment& segment) const {
    return {line(p.teacher, segment), teacher_scaling};
  }

  // Merges the sums of a thread group, and stores them. Every thread of the block must call it.
  template <typename Sums>
  PDS_DEVICE void store_part(const RowSegment& segment, Sums sums) const {
    sums = merge_over_group(sums, segment.group);
    if (segment.lane != 0 || !is_active(segment.row)) return;
    store(static_cast<Sums*>(parts) + segment.part * p.student.rows.count + segment.row, sums);
  }

  // Returns a row's sums, merged in order from what `store_part` wrote.
  template <typename Sums>
  PDS_DEVICE Sums merged_parts(int64_t row) const {
    const Sums* of_row = static_cast<const Sums*>(parts) + row;
    Sums sums = load(of_row);
    for (int part = 1; part < plan.parts; ++part) {
      sums.merge(load(of_row + part * p.student.rows.count));
    }
    return sums;
  }
};

// As for cross-entropy, the order of the sums does not depend on the GPU.
inline RowPlan plan_for_sums(const TokenProblem& p) { return plan_rows(p.student, 4, 1024, 64); }

inline RowPlan plan_for_gradient(const TokenProblem& p) {
  return plan_rows(p.student, 8, int64_t{1} << 20, 1024);
}

// This many blocks must fit on a multiprocessor together. They leave registers enough for no
// spills.
template <typename T>
constexpr int kResidentTokenBlocks = sizeof(T) == 8 ? 1 : 3;

// Returns the row of a thread, in a kernel that has one thread for each.
PDS_DEVICE int64_t row_of_thread() { return int64_t{blockIdx.x} * kThreads + threadIdx.x; }

}  // namespace pydevsync::cuda
