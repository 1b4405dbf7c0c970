// Reads and writes blocks of a row for the kernels of the token statistics and the divergences.
#pragma once

#include "common/tokens.h"
#include "cpu/loss_row.h"

namespace pydevsync::cpu::PDS_ISA {

// Returns the unscaled values of logits, which Scaling defines.
template <typename A>
PDS_INLINE Vec<A> unscaled(const Scaling<A>& scaling, Vec<A> logits) {
  const Vec<A> sloped = logits * scaling.slope;
  return scaling.is_capped ? tanh_of<A>(sloped) : sloped;
}

// Points to one row of an operand whose type is known only at run time.
struct Line {
  const View& view;
  int64_t offset;

  PDS_INLINE Line(const Rows& rows, const View& view, int64_t row)
      : view(view), offset(offset_of(rows, view, row)) {}

  PDS_INLINE int64_t offset_at(int64_t index) const { return offset + index * view.step; }

  // Returns the Lookahead with which a loop over a block of type A prefetches the block at `begin`.
  template <typename A>
  PDS_INLINE Lookahead lookahead(int64_t begin) const {
    const size_t bytes = size_of(view.dtype);
    const uintptr_t start = reinterpret_cast<uintptr_t>(view.data) + offset_at(begin) * bytes;
    return {reinterpret_cast<const void*>(start), bytes < sizeof(A) ? 1 : 0};
  }

  // Fills `block` with the unscaled values of some classes, and with -inf up to a whole vector.
  template <typename A>
  PDS_INLINE void read(const Scaling<A>& scaling, int64_t begin, int64_t size, A* block) const {
    load_line(view, offset_at(begin), view.step, size, block);
    if (!scaling.is_identity()) {
      for (int64_t i = 0; i < size; i += kLanes<A>) {
        store(block + i, unscaled(scaling, load(block + i)));
      }
    }
    for (int64_t i = size; i % kLanes<A>; ++i) block[i] = static_cast<A>(-INFINITY);
  }

  // Returns one unscaled value, with the bits that `read` gives it.
  template <typename A>
  PDS_INLINE A read_one(const Scaling<A>& scaling, int64_t index) const {
    return unscaled(scaling, splat(read_as<A>(view.data, view.dtype, offset_at(index))))[0];
  }

  // Rounds a block to the operand's type, and stores it from the class `begin` on.
  template <typename A>
  PDS_INLINE void write(int64_t begin, int64_t size, const A* block) const {
    with_type(view.dtype, [&](auto type) PDS_LAMBDA {
      using T = decltype(type);
      if constexpr (std::is_same_v<ComputeType<T>, A>) {
        store_line(static_cast<T*>(view.data) + offset_at(begin), view.step, size, block);
      }
    });
  }

  template <typename A>
  PDS_INLINE void write_one(int64_t index, A value) const {
    write_as(view.data, view.dtype, offset_at(index), value);
  }

  PDS_INLINE void clear(int64_t size) const {
    if (view.step == 1) {
      const int bytes = size_of(view.dtype);
      memset(static_cast<char*>(view.data) + offset * bytes, 0, size * bytes);
    } else {
      for (int64_t index = 0; index < size; ++index) write_one(index, 0.0f);
    }
  }
};

}  // namespace pydevsync::cpu::PDS_ISA
