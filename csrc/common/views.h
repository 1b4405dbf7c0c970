// Views strided tensors as rows: the last dimension is the row, and the others count the rows.
#pragma once

#include "common/dtypes.h"

namespace pydevsync {

// This equals MAX_ROW_DIMS in pydevsync/_backends/memory.py.
constexpr int kMaxRowDims = 8;

// Holds the leading dimensions, innermost first. Neighbours that all operands allow are merged, so
// a dense tensor has rank 1 and finding a row costs no division.
struct Rows {
  int64_t count;
  int rank;
  int64_t sizes[kMaxRowDims];
};

// Holds one operand's address and strides. `strides` has an entry for each dimension of the Rows.
struct View {
  void* data;  // null for an absent operand
  DType dtype;
  int64_t step;  // between neighbours in a row; all strides are in elements
  int64_t strides[kMaxRowDims];
};

// Returns the offset of a row's first element. Offsets are 64-bit because 16,384 tokens of a 152k
// vocabulary already pass 2^31 elements.
PDS_INLINE int64_t offset_of(const Rows& rows, const View& view, int64_t row) {
  int64_t offset = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
  for (int dim = 0; dim < rows.rank - 1; ++dim) {
    const int64_t outer = row / rows.sizes[dim];
    offset += (row - outer * rows.sizes[dim]) * view.strides[dim];
    row = outer;
  }
  return offset + row * view.strides[rows.rank - 1];
}

}  // namespace pydevsync
