// Defines a fingerprint: a 64-bit summary of an array's bytes, which tells whether they changed.
//
// The bytes are read as little-endian words, the last one padded with zeros. Each word is added to
// a key for its position and scrambled, and the results are summed modulo 2^64. Scrambling is one
// to one, so a change within one word always shows. Any other change shows unless two sums of
// scrambled numbers happen to agree. The order of the sum does not matter, so every back end and
// thread count gives the same value. It is no defence against a collision made on purpose.
#pragma once

#include "common/dtypes.h"

namespace pydevsync {

constexpr int kWordBytes = 8;
// The keys of neighbouring words differ by this, the odd number nearest 2^64 over the golden ratio.
constexpr uint64_t kKeyStep = 0x9E3779B97F4A7C15;

PDS_INLINE uint64_t key_of_word(int64_t index) {
  return static_cast<uint64_t>(index + 1) * kKeyStep;
}

// Applies the output function of the SplitMix64 generator. pydevsync/_backends/reference_bulk.py
// has the same in torch.
PDS_INLINE uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

// Describes one array, and where its fingerprint is summed.
struct FingerprintJob {
  const char* data;  // with any alignment
  int64_t bytes;
  int64_t count;  // of words, with a last one that is not whole
  uint64_t* sum;  // starts as zero
};

}  // namespace pydevsync
