// Casts arrays, reduces any number of them in one pass, and computes fingerprints.
#include "cpu/kernels.h"
#include "cpu/lines.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

// Casts adjacent elements, on vectors unless only one of the two types is double.
template <typename To, typename From>
void cast_line(To* to, const From* from, int64_t count) {
  if constexpr (std::is_same_v<ComputeType<To>, ComputeType<From>>) {
    for_each_vector<ComputeType<To>>(count, [&](int64_t i, auto lanes, int) PDS_LAMBDA {
      store(to + i, load(from + i, lanes), lanes);
    });
  } else {
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  }
}

void cast(void* to, DType to_dtype, const void* from, DType from_dtype, int64_t count) {
  with_type(to_dtype, [&](auto a) {
    with_type(from_dtype, [&](auto b) {
      cast_line(static_cast<decltype(a)*>(to), static_cast<const decltype(b)*>(from), count);
    });
  });
}

// Reduces `kVectors` vectors of every input at a time, so that the totals stay in registers.
template <typename T, Op kOp, int kVectors, typename Count>
PDS_INLINE void reduce_vectors(const ReduceJob& job, int64_t at, Count lanes) {
  using A = ComputeType<T>;
  const auto array = [&](int i) PDS_LAMBDA { return reinterpret_cast<T*>(job.arrays[i]) + at; };
  Vec<A> total[kVectors];
  for (int v = 0; v < kVectors; ++v) total[v] = load(array(0) + v * kLanes<A>, lanes);
  for (int input = 1; input < job.inputs; ++input) {
    const T* from = array(input);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      total[v] = combine<kOp>(total[v], load(from + v * kLanes<A>, lanes));
    }
  }
  if (kOp == Op::kSum && job.op == Op::kMean) {
    for (Vec<A>& vector : total) vector /= static_cast<A>(job.inputs);
  }
  for (int output = 0; output < job.outputs; ++output) {
    T* to = array(job.inputs + output);
    for (int v = 0; v < kVectors; ++v) store(to + v * kLanes<A>, total[v], lanes);
  }
}

// Reduces the elements [at, end) of a job.
template <typename T, Op kOp>
void reduce_range(const ReduceJob job, int64_t at, int64_t end) {
  constexpr int kWidth = kLanes<ComputeType<T>>;
  for (; at + 4 * kWidth <= end; at += 4 * kWidth) reduce_vectors<T, kOp, 4>(job, at, Whole{});
  for (; at + kWidth <= end; at += kWidth) reduce_vectors<T, kOp, 1>(job, at, Whole{});
  if (at < end) reduce_vectors<T, kOp, 1>(job, at, static_cast<int>(end - at));
}

void reduce(const ReduceJob& job, int64_t first, int64_t end) {
  with_type(job.dtype, [&](auto type) {
    with_op(job.op, [&](auto op) { reduce_range<decltype(type), op.value>(job, first, end); });
  });
}

// Returns what the words [first, end) add to the fingerprint. A sum of integers may be reordered,
// so the compiler puts this loop on vectors by itself.
uint64_t fingerprint(const FingerprintJob& job, int64_t first, int64_t end) {
  const int64_t end_of_whole = lesser(end, job.bytes / kWordBytes);
  uint64_t key = key_of_word(first);
  uint64_t sum = 0;
  for (int64_t index = first; index < end_of_whole; ++index) {
    uint64_t word;
    memcpy(&word, job.data + index * kWordBytes, kWordBytes);
    sum += scramble(word + key);
    key += kKeyStep;
  }
  if (end_of_whole < end) {
    uint64_t word = 0;
    memcpy(&word, job.data + end_of_whole * kWordBytes, job.bytes % kWordBytes);
    sum += scramble(word + key_of_word(end_of_whole));
  }
  return sum;
}

}  // namespace

extern const BulkKernels kBulk{cast, reduce, fingerprint};

}  // namespace pydevsync::cpu::PDS_ISA
