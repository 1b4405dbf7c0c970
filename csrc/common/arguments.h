// The tuples of numbers that Python passes, and the problems that they describe.
// pydevsync/_backends/native.py builds them, and has checked every pointer and size.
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
// first_class, total_classes, ignore_index, smoothing, scale, softcap
using SpecArgs = std::tuple<int64_t, int64_t, int64_t, double, double, double>;
// shape, logits, soft targets, labels, weight, spec
using LossArgs = std::tuple<Sizes, ViewArgs, ViewArgs, Address, Address, SpecArgs>;
// out, saved, upstream, upstream_step, divisor
using GradientArgs = std::tuple<ViewArgs, Address, Address, int64_t, Address>;
// The fields of FinishProblem, in order.
using FinishArgs = std::tuple<int, int64_t, int64_t, Address, Address, Address, int64_t, int64_t,
                              double, int, Address, Address, Address>;

template <typename T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);
}

struct Operand {
  const ViewArgs& args;
  View& view;
};

// Fills in the views of operands that share `shape`, and returns their rows.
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
    bool joins = rows.rank > 0;
    for (const auto& [args, view] : operands) {
      const int last = rows.rank - 1;
      joins = joins && std::get<2>(args)[dim] == view.strides[last] * rows.sizes[last];
    }
    if (joins) {
      rows.sizes[rows.rank - 1] *= shape[dim];
      continue;
    }
    for (const auto& [args, view] : operands) view.strides[rows.rank] = std::get<2>(args)[dim];
    rows.sizes[rows.rank++] = shape[dim];
  }
  rows.rank = greater(rows.rank, 1);
  return rows;
}

// `out` is a further operand with the logits' shape.
inline LossProblem loss_problem(const LossArgs& args, Operand out) {
  const auto& [shape, logits, soft, labels, weight, spec] = args;
  LossProblem p{};
  p.rows = lay_out(shape, {{logits, p.logits}, {soft, p.soft}, out});
  p.classes = shape.back();
  p.labels = pointer<int64_t>(labels);
  p.weight = pointer(weight);
  std::tie(p.first_class, p.total_classes, p.ignore_index, p.smoothing, p.scale, p.softcap) = spec;
  return p;
}

inline LossProblem loss_problem(const LossArgs& args) {
  View unused;
  return loss_problem(args, {std::get<1>(args), unused});
}

inline GradientProblem gradient_problem(const LossArgs& loss, const GradientArgs& args) {
  const auto& [out, saved, upstream, upstream_step, divisor] = args;
  GradientProblem p{{}, {}, pointer(saved), pointer(upstream), upstream_step, pointer(divisor)};
  p.loss = loss_problem(loss, {out, p.out});
  return p;
}

inline FinishProblem finish_problem(const FinishArgs& args) {
  const auto& [dtype, rows, parts, stats, labels, weight, classes, ignore_index, z_loss, reduction,
               loss, divisor, saved] = args;
  return {static_cast<DType>(dtype),
          rows,
          parts,
          pointer(stats),
          pointer<int64_t>(labels),
          pointer(weight),
          classes,
          ignore_index,
          z_loss,
          static_cast<Reduction>(reduction),
          pointer(loss),
          pointer(divisor),
          pointer(saved)};
}

}  // namespace pydevsync
