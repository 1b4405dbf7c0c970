// Computes the divergence of each row of a student from the teacher's, and its gradient.
//
// Both rows are taken in blocks of the compute type that stay in L1, so the two may have any dtypes
// and strides. The second pass of a mixture finds the rows in the caches.
#include "common/divergence.h"

#include "cpu/token_blocks.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

// Supplies the functions that ClassFormulas needs, on vectors.
template <typename A>
struct VectorMath {
  using Value = Vec<A>;

  static PDS_INLINE Value exp(Value x) { return exp_nonpositive<A>(x); }

  static PDS_INLINE ExpAndLessOne<Value> exp_and_less_one(Value x) {
    const auto [power, fraction] = split_exp2<A>(x * static_cast<A>(kLog2E));
    const Value excess = exp2_series<A>(fraction) * fraction;
    return {multiply_add(power, excess, power), multiply_add(power, excess, power - 1)};
  }

  static PDS_INLINE Value log_one_plus(Value x, Value sum) { return log_of_sum<A>(x, sum); }
};

// Holds the unscaled values of one block of a row.
template <typename A>
struct Block {
  alignas(64) A values[kBlock];
  Lookahead ahead;

  PDS_INLINE void read(const Line& line, const Scaling<A>& scaling, int64_t begin, int64_t size) {
    line.read(scaling, begin, size, values);
    ahead = line.lookahead<A>(begin + size);
  }

  // Returns the vector at `index`, and prefetches as much of the next block.
  PDS_INLINE Vec<A> at(int64_t index) const {
    ahead.prefetch_at(index * sizeof(A));
    return load(values + index);
  }
};

// Sums the exponentials of a block. Those of its maximum are counted apart from the rest.
template <typename A>
class BlockNormalizer {
 public:
  PDS_INLINE BlockNormalizer(const Block<A>& block, int64_t size, A gain)
      : gain_(gain), max_(max_of_block(block.values, size)) {}

  PDS_INLINE Vec<A> below(Vec<A> value) const { return (value - pivot_of(max_)) * gain_; }

  PDS_INLINE Vec<A> add(Vec<A> below) {
    const Vec<A> e = exp_nonpositive<A>(below);
    rest_ = below == 0 ? rest_ : rest_ + e;
    ties_ = below == 0 ? ties_ + 1 : ties_;
    return e;
  }

  PDS_INLINE Normalizer<double> result() const {
    const double other_ties = greater<double>(sum_of_lanes<A>(ties_) - 1, 0);
    return {gain_, max_, sum_of_lanes<A>(rest_) + other_ties};
  }

 private:
  A gain_;
  A max_;
  Vec<A> rest_ = {};
  Vec<A> ties_ = {};
};

// Returns what one block of each row adds to KL(first, second).
template <typename A>
PDS_INLINE KlSums<double> kl_sums(const Block<A>& first, A first_gain, const Block<A>& second,
                                  A second_gain, int64_t size) {
  BlockNormalizer<A> of_first(first, size, first_gain);
  BlockNormalizer<A> of_second(second, size, second_gain);
  Vec<A> cross = {};
  for (int64_t i = 0; i < size; i += kLanes<A>) {
    const Vec<A> first_below = of_first.below(first.at(i));
    const Vec<A> second_below = of_second.below(second.at(i));
    const Vec<A> e = of_first.add(first_below);
    of_second.add(second_below);
    cross = e > 0 ? multiply_add(e, first_below - second_below, cross) : cross;
  }
  return {of_first.result(), of_second.result(), sum_of_lanes<A>(cross)};
}

// Reads the student's and the teacher's logits for one token.
template <typename A>
struct RowPair {
  const TokenProblem& p;
  int64_t row;
  Scaling<A> student_scaling{p.student.scale, p.student.softcap};
  Scaling<A> teacher_scaling{p.teacher_scale, p.teacher_softcap};

  // Calls body(student, teacher, begin, size) for each block.
  template <typename Body>
  PDS_INLINE void for_each_block(Body body) const {
    const Line student_line(p.student.rows, p.student.logits, row);
    const Line teacher_line(p.student.rows, p.teacher, row);
    Block<A> student;
    Block<A> teacher;
    for (int64_t begin = 0; begin < p.student.classes; begin += kBlock) {
      const int64_t size = lesser(kBlock, p.student.classes - begin);
      student.read(student_line, student_scaling, begin, size);
      teacher.read(teacher_line, teacher_scaling, begin, size);
      body(student, teacher, begin, size);
    }
  }

  PDS_INLINE ClassFormulas<A, VectorMath<A>> formulas(const DivergenceRow<A>& saved) const {
    return {saved, student_scaling.gain, teacher_scaling.gain, p.beta};
  }
};

// Returns a row's results from one pass. With a mixture, `add_mixture` must follow.
template <typename A>
DivergenceRow<A> kl_of_row(const RowPair<A>& rows) {
  const bool teacher_first = teacher_is_first(rows.p);
  const A first_gain = (teacher_first ? rows.teacher_scaling : rows.student_scaling).gain;
  const A second_gain = (teacher_first ? rows.student_scaling : rows.teacher_scaling).gain;
  auto sums = KlSums<double>::empty(first_gain, second_gain);
  rows.for_each_block([&](auto& student, auto& teacher, int64_t, int64_t size) PDS_LAMBDA {
    const Block<A>& first = teacher_first ? teacher : student;
    const Block<A>& second = teacher_first ? student : teacher;
    sums.merge(kl_sums(first, first_gain, second, second_gain, size));
  });
  return finish_kl<A>(rows.p, sums);
}

// Reads the rows a second time, and puts the divergence through the mixture in `result`.
template <typename A>
void add_mixture(const RowPair<A>& rows, DivergenceRow<A>& result) {
  const auto formulas = rows.formulas(result);
  MixtureSums<double> sums{};
  rows.for_each_block([&](auto& student, auto& teacher, int64_t, int64_t size) PDS_LAMBDA {
    MixtureSums<Vec<A>> of_block{};
    for (int64_t i = 0; i < size; i += kLanes<A>) {
      of_block.merge(formulas.mixture_terms(student.at(i), teacher.at(i)));
    }
    sums.merge({sum_of_lanes<A>(of_block.student), sum_of_lanes<A>(of_block.teacher)});
  });
  finish_mixture(rows.p, sums, result);
}

// Writes the DivergenceRow of each of the rows [first_row, end_row).
template <typename A>
void stats_of_rows(const TokenProblem& p, int64_t first_row, int64_t end_row) {
  for (int64_t row = first_row; row < end_row; ++row) {
    auto& result = static_cast<DivergenceRow<A>*>(p.stats)[row];
    if (p.student.ignores(row)) {
      result = {};
      continue;
    }
    const RowPair<A> rows{p, row};
    result = kl_of_row(rows);
    if (has_mixture(p)) add_mixture(rows, result);
  }
}

// Writes the gradient of one row. `for_z` gives the gradient for z from the two unscaled values.
template <typename A, typename Formula>
void write_gradient(const RowPair<A>& rows, Formula for_z) {
  const TokenProblem& p = rows.p;
  const Line out(p.student.rows, p.out, rows.row);
  const Scaling<A> scaling = rows.student_scaling;
  const A factor = static_cast<const A*>(p.factor)[rows.row * p.factor_step];
  rows.for_each_block([&](auto& student, auto& teacher, int64_t begin, int64_t size) PDS_LAMBDA {
    const Lookahead next_out = out.lookahead<A>(begin + size);
    for (int64_t i = 0; i < size; i += kLanes<A>) {
      next_out.prefetch_at(i * sizeof(A));
      const Vec<A> value = student.at(i);
      store(student.values + i, for_z(value, teacher.at(i)) * (scaling.derivative(value) * factor));
    }
    out.write(begin, size, student.values);
  });
}

// Writes the gradient of each of the rows [first_row, end_row), by the formula that beta selects.
template <typename A>
void gradient_of_rows(const TokenProblem& p, int64_t first_row, int64_t end_row) {
  using V = Vec<A>;
  for (int64_t row = first_row; row < end_row; ++row) {
    if (p.student.ignores(row)) {
      Line(p.student.rows, p.out, row).clear(p.student.classes);
      continue;
    }
    const RowPair<A> rows{p, row};
    const auto formulas = rows.formulas(static_cast<const DivergenceRow<A>*>(p.stats)[row]);
    if (p.beta == 0) {
      write_gradient(rows, [=](V s, V t) PDS_LAMBDA { return formulas.forward_kl_gradient(s, t); });
    } else if (p.beta == 1) {
      write_gradient(rows, [=](V s, V t) PDS_LAMBDA { return formulas.reverse_kl_gradient(s, t); });
    } else {
      write_gradient(rows, [=](V s, V t) PDS_LAMBDA { return formulas.mixture_gradient(s, t); });
    }
  }
}

void stats(const TokenProblem& p, int64_t first_row, int64_t end_row) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (p.student.logits.dtype == DType::kFloat64) {
    stats_of_rows<double>(p, first_row, end_row);
  } else {
    stats_of_rows<float>(p, first_row, end_row);
  }
}

void gradient(const TokenProblem& p, int64_t first_row, int64_t end_row) {
  [[maybe_unused]] const FlushSubnormals flush;
  if (p.student.logits.dtype == DType::kFloat64) {
    gradient_of_rows<double>(p, first_row, end_row);
  } else {
    gradient_of_rows<float>(p, first_row, end_row);
  }
}

}  // namespace

extern const TokenKernels kDivergence{stats, gradient};

}  // namespace pydevsync::cpu::PDS_ISA
