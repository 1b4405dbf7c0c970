// Describes copies and reductions over a table of arrays, for both the CPU and the CUDA kernels.
#pragma once

#include "common/dtypes.h"

namespace pydevsync {

// Describes a dense tensor, or a slice of one, as runs of `width` adjacent elements whose starts
// are `pitch` elements apart.
struct Runs {
  char* data;
  int64_t width;
  int64_t pitch;

  PDS_INLINE int64_t offset_of(int64_t index) const {
    return index < width ? index : index / width * pitch + index % width;
  }
};

// Returns an element's size in bytes. A code is a DType, or minus the size of an element that is
// only ever copied.
PDS_INLINE int size_of_code(int code) { return code < 0 ? -code : size_of(DType{code}); }

// Describes a copy of `count` elements, which casts them if the two codes differ.
struct CopyJob {
  Runs to;
  Runs from;
  int64_t count;
  int to_code;
  int from_code;
};

// Casts one element. As in torch, a double reaches 16 bits by way of float.
template <typename To, typename From>
PDS_INLINE To convert(From x) {
  return narrow<To>(static_cast<ComputeType<To>>(widen(x)));
}

// Names a reduction. The order is that of OPS in pydevsync/_backends/interface.py.
enum class Op : int { kSum = 0, kMean = 1, kMax = 2, kMin = 3, kProd = 4 };

// Applies a reduction to two numbers or vectors. A NaN on either side comes through.
template <Op kOp, typename V>
PDS_INLINE V combine(V a, V b) {
  if constexpr (kOp == Op::kMax) return ((b > a) | (b != b)) ? b : a;
  if constexpr (kOp == Op::kMin) return ((b < a) | (b != b)) ? b : a;
  return kOp == Op::kProd ? a * b : a + b;
}

// Calls `body` with `op` as a constant. A mean is combined as a sum.
template <typename Body>
inline __attribute__((always_inline)) void with_op(Op op, Body&& body) {
  if (op == Op::kMax) return body(std::integral_constant<Op, Op::kMax>{});
  if (op == Op::kMin) return body(std::integral_constant<Op, Op::kMin>{});
  if (op == Op::kProd) return body(std::integral_constant<Op, Op::kProd>{});
  return body(std::integral_constant<Op, Op::kSum>{});
}

// Combines the inputs from first to last in the compute type, and writes the result to each output.
struct ReduceJob {
  char* const* arrays;  // the inputs, then the outputs; all dense
  int inputs;
  int outputs;
  int64_t count;
  DType dtype;
  Op op;
};

}  // namespace pydevsync
