// Declares the single-threaded kernels, of which there is one set for each instruction set.
#pragma once

#include "common/bulk.h"
#include "common/fingerprint.h"
#include "common/loss.h"
#include "common/tokens.h"

namespace pydevsync::cpu {

// Selects the classes [begin, end) of the rows [first_row, end_row).
struct Tile {
  int64_t first_row;
  int64_t end_row;
  int64_t begin;
  int64_t end;
};

struct LossKernels {
  // Writes stats[row] for each row of the tile.
  void (*stats)(const LossProblem&, Tile, void* stats);
  void (*gradient)(const GradientProblem&, Tile);
};

struct InPlaceKernels {
  // For a tile of whole, contiguous rows: writes stats[row], and the gradient over the row.
  void (*stats_and_gradient)(const GradientProblem&, Tile, void* stats);
  void (*scale)(const ScaleProblem&, Tile);
};

using TokenKernel = void (*)(const TokenProblem&, int64_t first_row, int64_t end_row);

struct TokenKernels {
  TokenKernel stats;
  TokenKernel gradient;
};

struct BulkKernels {
  void (*cast)(void* to, DType to_dtype, const void* from, DType from_dtype, int64_t count);
  void (*reduce)(const ReduceJob&, int64_t first, int64_t end);
  // Returns what the words [first, end) add to the fingerprint.
  uint64_t (*fingerprint)(const FingerprintJob&, int64_t first, int64_t end);
};

// The numbers are those of FUNCTIONS in tests/csrc/test_vector_math.py.
enum class MathFunction : int { kExp2 = 0, kExp = 1, kLog1p = 2, kTanh = 3 };

// Holds all the kernels of one instruction set.
struct Kernels {
  const char* name;
  const LossKernels& along;   // a vector holds neighbouring classes of one row
  const LossKernels& across;  // a vector holds one class of neighbouring rows
  const InPlaceKernels& in_place;
  const TokenKernels& token_statistics;
  const TokenKernels& divergence;
  const BulkKernels& bulk;
  // Replaces float32 or float64 values with their results. Only tests call it.
  void (*sample_math)(MathFunction, DType, void* values, int64_t size);
};

}  // namespace pydevsync::cpu
