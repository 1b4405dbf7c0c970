// Computes the loss and its gradient from one read of the logits, and scales that gradient later.
//
// A row is still in L2 when its statistics are known, and its gradient then takes its place. Both
// passes over a row prefetch half of the next one, so that memory is busy throughout.
#include "cpu/loss_row.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

// Writes the statistics of each row of the tile, and then its gradient over it.
template <typename T, typename A = ComputeType<T>>
void overwrite_tile(const GradientProblem& g, Tile tile, RowStats<A>* out) {
  const LossProblem& p = g.loss;
  const LossFactors<A> factors(p);
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    if (p.ignores(row)) {
      out[row] = RowStats<A>::empty();
      clear_row<T>(g, row, tile);
      continue;
    }
    const int64_t next = lesser(row + 1, p.rows.count - 1);
    const Lookahead ahead{row_of<const T>(p.rows, p.logits, next), 1};
    out[row] = stats_of_row<T>(p, factors, row, tile, ahead);
    gradient_of_row<T, false>(g, factors, p.saved_row_of(row, out[row]), row, tile,
                              ahead.after(p.classes * sizeof(T)));
  }
}

void stats_and_gradient(const GradientProblem& g, Tile tile, void* out) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(g.out.dtype, [&](auto type) {
    using T = decltype(type);
    overwrite_tile<T>(g, tile, static_cast<RowStats<ComputeType<T>>*>(out));
  });
}

// Multiplies a tile in place, as ScaleProblem describes.
template <typename T, typename A = ComputeType<T>>
void scale_tile(const ScaleProblem& p, Tile tile) {
  const A factor = *static_cast<const A*>(p.factor);
  const int64_t step = p.values.step;
  const auto scaled = [=](Vec<A> values)
                          PDS_LAMBDA { return values == 0 ? values : values * factor; };
  for (int64_t row = tile.first_row; row < tile.end_row; ++row) {
    T* values = row_of<T>(p.rows, p.values, row);
    for (int64_t begin = tile.begin; begin < tile.end; begin += kBlock) {
      const int64_t size = lesser(kBlock, tile.end - begin);
      T* block = values + begin * step;
      if (step == 1) {
        for_each_vector<A>(size, [&](int64_t i, auto count, int) PDS_LAMBDA {
          prefetch(block + i, 4096);
          store(block + i, scaled(load(block + i, count)), count);
        });
        continue;
      }
      alignas(64) A line[kBlock];
      load_line(block, step, size, line);
      for (int64_t i = 0; i < size; i += kLanes<A>) store(line + i, scaled(load(line + i)));
      store_line(block, step, size, line);
    }
  }
}

void scale(const ScaleProblem& p, Tile tile) {
  [[maybe_unused]] const FlushSubnormals flush;
  with_type(p.values.dtype, [&](auto type) { scale_tile<decltype(type)>(p, tile); });
}

}  // namespace

extern const InPlaceKernels kInPlace{stats_and_gradient, scale};

}  // namespace pydevsync::cpu::PDS_ISA
