// Loops over contiguous elements at the speed of memory, for work that treats all of them alike.
//
// A word is as many elements as fill one vector in memory: one vector of the compute type, or two
// for a 16-bit type. The even and odd elements of bfloat16 are the two halves of 32-bit lanes,
// which spares every shuffle. So the loops show the elements in no particular order.
#pragma once

#include "cpu/lines.h"

namespace pydevsync::cpu::PDS_ISA {

constexpr int kLineBytes = 64;

template <typename T>
constexpr int kWord = kVectorBytes / sizeof(T);

template <typename T>
struct Word {
  Vec<ComputeType<T>> parts[sizeof(ComputeType<T>) / sizeof(T)];
};

using RawWord = Bits<float>;

// Converts a word to vectors of the compute type.
template <typename T>
PDS_INLINE Word<T> widen_word(RawWord raw) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {{bit_cast<Vec<float>>(raw << 16), bit_cast<Vec<float>>(raw & 0xffff0000)}};
  } else if constexpr (std::is_same_v<T, Float16>) {
    Halves halves[2];
    memcpy(halves, &raw, sizeof(raw));
    return {{widen_lanes(T{}, halves[0]), widen_lanes(T{}, halves[1])}};
  } else {
    return {{bit_cast<Vec<T>>(raw)}};
  }
}

// Reverses widen_word. In bfloat16, ties round away from zero, and the word must hold no NaN.
template <typename T>
PDS_INLINE RawWord narrow_word(const Word<T>& word) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const RawWord even = bit_cast<RawWord>(word.parts[0]) + 0x8000;
    const RawWord odd = bit_cast<RawWord>(word.parts[1]) + 0x8000;
#if defined(PDS_NEON)
    return vsriq_n_u32(odd, even, 16);
#else
    return even >> 16 | (odd & 0xffff0000);
#endif
  } else if constexpr (std::is_same_v<T, Float16>) {
    const Halves halves[] = {narrow_lanes(T{}, word.parts[0]), narrow_lanes(T{}, word.parts[1])};
    return bit_cast<RawWord>(halves);
  } else {
    return bit_cast<RawWord>(word.parts[0]);
  }
}

// Says which memory a loop prefetches while it works, so that the bus is never idle. When the loop
// is `done` bytes into its own run, it prefetches the line at `start + (done >> slowdown)`.
struct Lookahead {
  const void* start;
  int slowdown;

  PDS_INLINE Lookahead after(int64_t done) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(start) + (done >> slowdown);
    return {reinterpret_cast<const void*>(address), slowdown};
  }

  PDS_INLINE void prefetch_at(int64_t done) const { prefetch(start, done >> slowdown); }
};

// Calls body(values, count, chain) for each vector of a run; see for_each_vector.
template <typename T, typename Body>
PDS_INLINE void for_each_value(const T* from, int64_t size, const Lookahead* ahead, Body body) {
  constexpr int kComputeLanes = kLanes<ComputeType<T>>;
  constexpr int kParts = kWord<T> / kComputeLanes;
  int64_t i = 0;
  for (; i + kChains * kComputeLanes <= size; i += kChains * kComputeLanes) {
#pragma GCC unroll 4
    for (int word = 0; word < kChains / kParts; ++word) {
      const int64_t first = i + word * kWord<T>;
      if (ahead && word * kVectorBytes % kLineBytes == 0) ahead->prefetch_at(first * sizeof(T));
      const Word<T> values = widen_word<T>(load_raw<RawWord>(from + first, Whole{}));
#pragma GCC unroll 2
      for (int part = 0; part < kParts; ++part) {
        body(values.parts[part], Whole{}, word * kParts + part);
      }
    }
  }
  for (; i + kComputeLanes <= size; i += kComputeLanes) body(load(from + i), Whole{}, 0);
  if (const int count = static_cast<int>(size - i)) body(load(from + i, count), count, 1);
}

// Writes to[i] = function(from[i]), where `to` may be `from`. With kNonTemporal, whole cache lines
// go straight to memory, and the caller must call finish_streaming(). See narrow_word for bfloat16.
template <bool kNonTemporal, typename T, typename Function>
PDS_INLINE void map_run(T* to, const T* from, int64_t size, Lookahead ahead, Function function) {
  const auto map_word = [&](int64_t i, auto count) PDS_LAMBDA {
    Word<T> word = widen_word<T>(load_raw<RawWord>(from + i, count));
#pragma GCC unroll 2
    for (auto& part : word.parts) part = function(part);
    return narrow_word(word);
  };
  const auto map_edge = [&](int64_t begin, int64_t end) PDS_LAMBDA {
    for (int64_t i = begin; i < end; i += kWord<T>) {
      if (end - i >= kWord<T>) {
        store_raw(to + i, map_word(i, Whole{}), Whole{});
      } else {
        store_raw(to + i, map_word(i, static_cast<int>(end - i)), static_cast<int>(end - i));
      }
    }
  };
  constexpr int kLine = kLineBytes / sizeof(T);
  const int64_t to_line = (0 - reinterpret_cast<uintptr_t>(to)) % kLineBytes / sizeof(T);
  int64_t i = lesser(size, to_line);
  map_edge(0, i);
#pragma GCC unroll 2
  for (; i + kLine <= size; i += kLine) {
    ahead.prefetch_at(i * sizeof(T));
#pragma GCC unroll 4
    for (int word = 0; word < kLine; word += kWord<T>) {
      if constexpr (kNonTemporal) {
        stream_raw(to + i + word, map_word(i + word, Whole{}));
      } else {
        store_raw(to + i + word, map_word(i + word, Whole{}), Whole{});
      }
    }
  }
  map_edge(i, size);
}

}  // namespace pydevsync::cpu::PDS_ISA
