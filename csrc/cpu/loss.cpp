// Splits the loss into tiles, and divides them among the threads.
#include "cpu/loss.h"

#include "cpu/host.h"

namespace pydevsync::cpu {
namespace {

// This many elements are worth waking a thread for.
constexpr int64_t kGrain = 16384;

// Holds the layout's kernels and the size of their tiles.
struct Plan {
  const LossKernels& kernels;
  int64_t band;   // rows in a tile
  int64_t span;   // classes in a tile
  int64_t parts;  // tiles along a row
};

// Chooses the layout and the tiles. The plan depends on the shape and strides alone, and with it
// the order of every sum.
Plan plan_for(const Kernels& kernels, const LossProblem& p) {
  const bool rows_are_nearer = p.logits.step != 1 && p.logits.strides[0] < p.logits.step;
  const bool across = p.rows.sizes[0] >= 8 && (p.classes < 32 || rows_are_nearer);
  const int64_t band = across ? 256 : 1;
  // With few rows, the threads share each row.
  const bool has_few_rows = p.rows.count < 64 * band;
  const int64_t short_span = across ? 1024 : kGrain;
  const int64_t span = has_few_rows ? short_span : int64_t{1} << 20;
  return {across ? kernels.across : kernels.along, band, span,
          greater<int64_t>(1, ceil_div(p.classes, span))};
}

// Calls body(part, tile) on tiles that cover the problem.
template <typename Body>
void for_each_tile(const LossProblem& p, const Plan& plan, const Body& body) {
  const int64_t bands = ceil_div(p.rows.count, plan.band);
  const int64_t elements = plan.band * greater<int64_t>(1, lesser(plan.span, p.classes));
  parallel_for(bands * plan.parts, ceil_div(kGrain, elements), [&](int64_t first, int64_t end) {
    if (plan.parts == 1) {
      return body(0, Tile{first * plan.band, lesser(end * plan.band, p.rows.count), 0, p.classes});
    }
    for (int64_t task = first; task < end; ++task) {
      const int64_t row = task / plan.parts * plan.band;
      const int64_t part = task % plan.parts;
      body(part, Tile{row, lesser(row + plan.band, p.rows.count), part * plan.span,
                      lesser((part + 1) * plan.span, p.classes)});
    }
  });
}

// Takes the statistics of every tile, and merges those of each row in order.
template <typename A>
void row_stats_in(const Plan& plan, const LossProblem& p, RowStats<A>* stats) {
  const int64_t rows = p.rows.count;
  std::vector<RowStats<A>> parts(plan.parts > 1 ? plan.parts * rows : 0);
  RowStats<A>* out = plan.parts > 1 ? parts.data() : stats;
  for_each_tile(p, plan,
                [&](int64_t part, Tile tile) { plan.kernels.stats(p, tile, out + part * rows); });
  // With a single part, the kernels have written to `stats` already.
  for (int64_t row = 0; plan.parts > 1 && row < rows; ++row) {
    stats[row] = merge_parts<A>(out, plan.parts, rows, row);
  }
}

// Finishes the rows in bands of a fixed size, so that the sums do not depend on the threads.
template <typename A>
void finish_rows_in(const FinishProblem& p) {
  constexpr int64_t kBand = 2048;
  std::vector<Totals> bands(ceil_div(p.rows, kBand));
  parallel_for(bands.size(), 1, [&](int64_t first, int64_t end) {
    for (int64_t band = first; band < end; ++band) {
      Totals totals{};
      for (int64_t row = band * kBand; row < lesser(p.rows, (band + 1) * kBand); ++row) {
        totals.merge(finish_row<A>(p, row));
      }
      bands[band] = totals;
    }
  });
  Totals totals{};
  for (const Totals& band : bands) totals.merge(band);
  store_totals<A>(p, totals);
}

}  // namespace

void row_stats(const Kernels& kernels, const LossProblem& p, void* stats) {
  with_type(p.logits.dtype, [&](auto type) {
    row_stats_in(plan_for(kernels, p), p,
                 static_cast<RowStats<ComputeType<decltype(type)>>*>(stats));
  });
}

void finish_rows(const FinishProblem& p) {
  if (p.dtype == DType::kFloat64) {
    finish_rows_in<double>(p);
  } else {
    finish_rows_in<float>(p);
  }
}

void row_gradient(const Kernels& kernels, const GradientProblem& p) {
  const Plan plan = plan_for(kernels, p.loss);
  for_each_tile(p.loss, plan, [&](int64_t, Tile tile) { plan.kernels.gradient(p, tile); });
}

// A row belongs to one thread, so a few long rows are left to the kernels that share them.
bool reads_once(const Kernels& kernels, const LossProblem& p) {
  const Plan plan = plan_for(kernels, p);
  const bool along = &plan.kernels == &kernels.along && p.logits.step == 1;
  return along && (plan.parts == 1 || p.rows.count >= 8);
}

void stats_and_gradient(const Kernels& kernels, const GradientProblem& g, void* stats) {
  const int64_t classes = g.loss.classes;
  parallel_for(g.loss.rows.count, ceil_div(kGrain, classes), [&](int64_t first, int64_t end) {
    kernels.in_place.stats_and_gradient(g, Tile{first, end, 0, classes}, stats);
  });
}

void scale(const Kernels& kernels, const ScaleProblem& p) {
  if (read_as<double>(p.factor, compute_dtype(p.values.dtype), 0) == 1) return;
  const int64_t parts = ceil_div(p.size, kGrain);
  parallel_for(p.rows.count * parts, ceil_div(kGrain, p.size), [&](int64_t first, int64_t end) {
    for (int64_t task = first; task < end; ++task) {
      const int64_t row = task / parts;
      const int64_t begin = task % parts * kGrain;
      kernels.in_place.scale(p, Tile{row, row + 1, begin, lesser(begin + kGrain, p.size)});
    }
  });
}

void for_each_token(TokenKernel kernel, const TokenProblem& p) {
  parallel_for(p.student.rows.count, ceil_div(kGrain, p.student.classes),
               [&](int64_t first, int64_t end) { kernel(p, first, end); });
}

int64_t first_bad_label(const int64_t* labels, int64_t count, int64_t classes,
                        int64_t ignore_index) {
  for (int64_t i = 0; i < count; ++i) {
    const bool outside = static_cast<uint64_t>(labels[i]) >= static_cast<uint64_t>(classes);
    if (outside & (labels[i] != ignore_index)) return i;
  }
  return -1;
}

}  // namespace pydevsync::cpu
