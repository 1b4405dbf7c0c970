// Moves strided lines of any element type to and from short dense arrays of the compute type.
#pragma once

#include "common/views.h"
#include "cpu/simd.h"

namespace pydevsync::cpu::PDS_ISA {

// Loads and widens `size` elements that lie `step` apart. `to` is filled with zeros up to a whole
// vector.
template <typename T, typename A>
PDS_INLINE void load_line(const T* from, int64_t step, int64_t size, A* to) {
  if constexpr (std::is_same_v<ComputeType<T>, A>) {
    if (step == 1) {
      return for_each_vector<A>(size, [&](int64_t i, auto count, int)
                                          PDS_LAMBDA { store(to + i, load(from + i, count)); });
    }
  }
  if (size % kLanes<A>) store(to + size - size % kLanes<A>, Vec<A>{});
  for (int64_t i = 0; i < size; ++i) to[i] = static_cast<A>(widen(from[i * step]));
}

// Does the same for an operand whose type is known only at run time.
template <typename A>
void load_line(const View& view, int64_t offset, int64_t step, int64_t size, A* to) {
  with_type(view.dtype, [&](auto type) PDS_LAMBDA {
    load_line(static_cast<const decltype(type)*>(view.data) + offset, step, size, to);
  });
}

// Rounds `size` values to T, and stores them `step` apart.
template <typename T>
PDS_INLINE void store_line(T* to, int64_t step, int64_t size, const ComputeType<T>* from) {
  if (step == 1) {
    return for_each_vector<ComputeType<T>>(
        size, [&](int64_t i, auto count, int) PDS_LAMBDA { store(to + i, load(from + i), count); });
  }
  for (int64_t i = 0; i < size; ++i) to[i * step] = narrow<T>(from[i]);
}

// Asks for the memory that will be read `ahead` bytes on. It cannot fault.
PDS_INLINE void prefetch(const void* address, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(address) + ahead), 0,
                     2);
}

}  // namespace pydevsync::cpu::PDS_ISA
