// Turns the tuple of numbers that Python passes into a TokenProblem.
// pydevsync/_backends/native_tokens.py builds it, and has checked every pointer and size.
#pragma once

#include "common/arguments.h"
#include "common/tokens.h"

namespace pydevsync {

// ignore_index, scale, softcap, teacher_scale, teacher_softcap, beta, all_statistics
using TokenOptionArgs = std::tuple<int64_t, double, double, double, double, double, bool>;
// shape, logits, teacher, out, labels, options, stats, factor, factor_step
using TokenArgs = std::tuple<Sizes, ViewArgs, ViewArgs, ViewArgs, Address, TokenOptionArgs, Address,
                             Address, int64_t>;

inline TokenProblem token_problem(const TokenArgs& args) {
  const auto& [shape, logits, teacher, out, labels, options, stats, factor, factor_step] = args;
  TokenProblem p{};
  LossProblem& student = p.student;
  student.rows = lay_out(shape, {{logits, student.logits}, {teacher, p.teacher}, {out, p.out}});
  student.classes = shape.back();
  student.total_classes = shape.back();
  student.labels = pointer<int64_t>(labels);
  std::tie(student.ignore_index, student.scale, student.softcap, p.teacher_scale, p.teacher_softcap,
           p.beta, p.all_statistics) = options;
  p.stats = pointer(stats);
  p.factor = pointer(factor);
  p.factor_step = factor_step;
  return p;
}

}  // namespace pydevsync
