// Turns the tuples of numbers that Python passes into the problem structs of common/loss.h.
// pydevsync/_backends/arguments.py declares the same tuples. native.py builds them, and has checked
// every pointer and size.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <tuple>
#include <vector>

#include "common/loss.h"

namespace pydevsync {

using Address = uintptr_t;
using Sizes = std::vector<int64_t>;

// address, dtype, strides
using ViewArgs = std::tuple<Address, int, Sizes>;
// ignore_index, smoothing, scale, softcap, z_loss, reduction
using OptionArgs = std::tuple<int64_t, double, double, double, double, int>;
// shape, logits, soft targets, labels, weight, first_class, total_classes, options
using LossArgs =
    std::tuple<Sizes, ViewArgs, ViewArgs, Address, Address, int64_t, int64_t, OptionArgs>;
// out, saved, grad_output, grad_output_step
using GradientArgs = std::tuple<ViewArgs, Address, Address, int64_t>;
// dtype, rows, parts, stats, labels, weight, classes, options, loss, divisor, saved
using FinishArgs = std::tuple<int, int64_t, int64_t, Address, Address, Address, int64_t, OptionArgs,
                              Address, Address, Address>;
// shape, values, factor
using ScaleArgs = std::tuple<Sizes, ViewArgs, Address>;
// Contiguous logits with labels: logits, dtype, rows, classes, labels, options, loss_dtype, saved.
// `saved` holds SavedRow[rows] and then the mean's divisor.
using ContiguousArgs =
    std::tuple<Address, int, int64_t, int64_t, Address, OptionArgs, int, Address>;

template <typename T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

// Pairs an operand's arguments with the view that `lay_out` fills in from them.
struct Operand {
  const ViewArgs& args;
  View& view;
};

// Fills in the views of operands that share `shape`, and returns their rows. A leading
// dimension is merged with the one inside it where the strides of every operand allow that.
inline Rows lay_out(const Sizes& shape, std::initializer_list<Operand> operands) {
  if (shape.empty() || shape.size() > kMaxRowDims + 1) {
    throw std::invalid_argument("the kernels take tensors of 1 to 9 dimensions");
  }
  for (const Operand& operand : operands) {
    const auto& [address, dtype, strides] = operand.args;
    operand.view = {pointer(address), static_cast<DType>(dtype), strides.at(shape.size() - 1), {}};
  }
  Rows rows{1, 0, {1}};
  for (int dim = static_cast<int>(shape.size()) - 2; dim >= 0; --dim) {
    rows.count *= shape[dim];
    if (shape[dim] == 1) continue;
    bool can_merge = rows.rank > 0;
    for (const auto& [args, view] : operands) {
      const int last = rows.rank - 1;
      can_merge = can_merge && std::get<2>(args)[dim] == view.strides[last] * rows.sizes[last];
    }
    if (can_merge) {
      rows.sizes[rows.rank - 1] *= shape[dim];
      continue;
    }
    for (const auto& [args, view] : operands) view.strides[rows.rank] = std::get<2>(args)[dim];
    rows.sizes[rows.rank] = shape[dim];
    ++rows.rank;
  }
  rows.rank = greater(rows.rank, 1);
  return rows;
}

inline void set_options(LossProblem& p, const OptionArgs& options) {
  std::tie(p.ignore_index, p.smoothing, p.scale, p.softcap, p.z_loss, std::ignore) = options;
}

inline Reduction reduction_of(const OptionArgs& options) {
  return static_cast<Reduction>(std::get<5>(options));
}

// Returns the LossProblem, and fills in the view of `out`, a further operand with the logits'
// shape.
inline LossProblem loss_problem(const LossArgs& args, Operand out) {
  const auto& [shape, logits, soft, labels, weight, first_class, total_classes, options] = args;
  LossProblem p{};
  p.rows = lay_out(shape, {{logits, p.logits}, {soft, p.soft}, out});
  p.classes = shape.back();
  p.first_class = first_class;
  p.total_classes = total_classes;
  p.labels = pointer<int64_t>(labels);
  p.weight = pointer(weight);
  set_options(p, options);
  return p;
}

// Returns the LossProblem for a kernel that has no output of the logits' shape.
inline LossProblem loss_problem(const LossArgs& args) {
  View unused;
  return loss_problem(args, {std::get<1>(args), unused});
}

inline GradientProblem gradient_problem(const LossArgs& loss, const GradientArgs& args) {
  const auto& [out, saved, grad_output, grad_output_step] = args;
  GradientProblem g{};
  g.loss = loss_problem(loss, {out, g.out});
  g.saved = pointer(saved);
  g.grad_output = pointer(grad_output);
  g.grad_output_dtype = compute_dtype(g.out.dtype);
  g.grad_output_step = grad_output_step;
  return g;
}

inline FinishProblem finish_problem(const FinishArgs& args) {
  const auto& [dtype, rows, parts, stats, labels, weight, classes, options, loss, divisor, saved] =
      args;
  FinishProblem p{};
  p.dtype = static_cast<DType>(dtype);
  p.loss_dtype = p.dtype;
  p.rows = rows;
  p.parts = parts;
  p.stats = pointer(stats);
  p.labels = pointer<int64_t>(labels);
  p.weight = pointer(weight);
  p.classes = classes;
  std::tie(p.ignore_index, std::ignore, std::ignore, std::ignore, p.z_loss, std::ignore) = options;
  p.reduction = reduction_of(options);
  p.loss = pointer(loss);
  p.divisor = pointer(divisor);
  p.saved = pointer(saved);
  return p;
}

inline ScaleProblem scale_problem(const ScaleArgs& args) {
  const auto& [shape, values, factor] = args;
  ScaleProblem p{};
  p.rows = lay_out(shape, {{values, p.values}});
  p.size = shape.back();
  p.factor = pointer(factor);
  return p;
}

// Describes the three steps of the loss of contiguous logits: statistics, finish and gradient.
// Python then needs only one call for the forward pass, and one for the backward pass.
class ContiguousLoss {
 public:
  explicit ContiguousLoss(const ContiguousArgs& args) {
    const auto& [logits, dtype, rows, classes, labels, options, loss_dtype, saved] = args;
    loss_.rows = {rows, 1, {rows}};
    loss_.classes = classes;
    loss_.total_classes = classes;
    loss_.logits = {pointer(logits), static_cast<DType>(dtype), 1, {classes}};
    loss_.labels = pointer<int64_t>(labels);
    set_options(loss_, options);
    const DType stats_dtype = compute_dtype(loss_.logits.dtype);
    const Address divisor =
        saved + rows * (sizeof(SavedRow<float>) / sizeof(float)) * size_of(stats_dtype);
    finish_ = finish_problem({static_cast<int>(stats_dtype), rows, 1, 0, labels, 0, classes,
                              options, 0, divisor, saved});
    finish_.loss_dtype = static_cast<DType>(loss_dtype);
  }

  const LossProblem& loss() const { return loss_; }

  int64_t stats_bytes() const {
    return loss_.rows.count * (sizeof(RowStats<float>) / sizeof(float)) * size_of(finish_.dtype);
  }

  FinishProblem finish(const void* stats, Address loss) const {
    FinishProblem p = finish_;
    p.stats = stats;
    p.loss = pointer(loss);
    return p;
  }

  GradientProblem gradient(Address grad_output, Address out) const {
    GradientProblem g{};
    g.loss = loss_;
    g.out = loss_.logits;
    g.out.data = pointer(out);
    g.saved = finish_.saved;
    g.grad_output = pointer(grad_output);
    g.grad_output_dtype = finish_.loss_dtype;
    g.grad_output_step = finish_.reduction == Reduction::kNone ? 1 : 0;
    g.divisor = finish_.reduction == Reduction::kMean ? finish_.divisor : nullptr;
    return g;
  }

 private:
  LossProblem loss_{};
  FinishProblem finish_{};
};

}  // namespace pydevsync
