// Computes cross-entropy with vectors along each row. This layout suits long rows.
#include "cpu/loss_row.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

// Returns the Lookahead for a loop over one row of the tile.
template <typename T>
PDS_INLINE Lookahead along_tile(const LossProblem& p, int64_t row, Tile tile) {
  return just_ahead_of(row_of<const T>(p.rows, p.logits, row) + tile.begin * p.logits.step);
}

void stats(const LossProblem& p, Tile tile, void* out) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(p.logits.dtype, [&](auto type) {
    using T = decltype(type);
    const LossFactors<ComputeType<T>> factors(p);
    for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
      static_cast<RowStats<ComputeType<T>>*>(out)[row] =
          p.ignores(row) ? RowStats<ComputeType<T>>::empty()
                         : stats_of_row<T>(p, factors, row, tile, along_tile<T>(p, row, tile));
    }
  });
}

// Writes the gradient of each row of the tile. See map_run for kNonTemporal.
template <typename T, bool kNonTemporal, typename A = ComputeType<T>>
void gradient_of_tile(const GradientProblem& g, Tile tile) {
  const LossFactors<A> factors(g.loss);
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    if (g.loss.ignores(row)) {
      clear_row<T>(g, row, tile);
      continue;
    }
    const SavedRow<A> saved = static_cast<const SavedRow<A>*>(g.saved)[row];
    gradient_of_row<T, kNonTemporal>(g, factors, saved, row, tile,
                                     along_tile<T>(g.loss, row, tile));
  }
  if (kNonTemporal) finish_streaming();
}

void gradient(const GradientProblem& g, Tile tile) {
  [[maybe_unused]] const FlushSubnormals flush;
  const bool non_temporal = bypasses_caches(g.loss, g.out);
  with_type(g.out.dtype, [&](auto type) {
    using T = decltype(type);
    if (non_temporal) {
      gradient_of_tile<T, true>(g, tile);
    } else {
      gradient_of_tile<T, false>(g, tile);
    }
  });
}

}  // namespace

extern const LossKernels kAlong{stats, gradient};

}  // namespace pydevsync::cpu::PDS_ISA
