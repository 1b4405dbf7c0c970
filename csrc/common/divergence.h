// Defines the divergence of a student's row p from a teacher's row q, and its gradient for z.
//
//   beta = 0   KL(q, p)                                        p - q
//   beta = 1   R = KL(p, q)                                    p (log(p / q) - R)
//   otherwise  beta KL(q, M) + (1 - beta) K, K = KL(p, M)      (1 - beta) p (log(p / M) - K)
//
// M is beta q + (1 - beta) p. A KL takes one read of the two rows. The mixture needs both
// normalizers first, so it takes a second. A student is often close to its teacher, so p - q and
// log(p / M) are made from log(p / q) through expm1 and log1p, and never by a subtraction.
// pydevsync/_backends/token_formulas.py states the same in torch.
#pragma once

#include "common/tokens.h"

namespace pydevsync {

// Holds what some of a row's classes add to the sum under its softmax.
template <typename A>
struct Normalizer {
  A gain;  // of the Scaling
  A max;   // of the unscaled values
  A rest;  // the sum of exp(d) over all classes but one that holds the maximum, d = z - max z

  // Returns d for an unscaled value.
  PDS_INLINE A below(A unscaled) const { return (unscaled - pivot_of(max)) * gain; }

  PDS_INLINE void merge(Normalizer other) {
    const Normalizer lower = other.max > max ? *this : other;
    if (other.max > max) *this = other;
    rest += (1 + lower.rest) * exp_of(below(lower.max));
  }
};

// Holds what some classes add to KL(first, second).
template <typename A>
struct KlSums {
  Normalizer<A> first;
  Normalizer<A> second;
  A cross;  // the sum of exp(first's d) (first's d - second's d), where 0 times anything is 0

  static PDS_INLINE KlSums empty(A first_gain, A second_gain) {
    const A minus_infinity = static_cast<A>(-INFINITY);
    return {{first_gain, minus_infinity, 0}, {second_gain, minus_infinity, 0}, 0};
  }

  // Returns a part's `cross`, relative to our maxima.
  PDS_INLINE A cross_of(const KlSums& part) const {
    const A fall = first.below(part.first.max);
    const A rescale = exp_of(fall);
    const A shift = fall - second.below(pivot_of(part.second.max));
    return rescale > 0 ? rescale * (part.cross + (1 + part.first.rest) * shift) : 0;
  }

  PDS_INLINE void merge(KlSums other) {
    const KlSums earlier = *this;
    first.merge(other.first);
    second.merge(other.second);
    cross = cross_of(earlier) + cross_of(other);
  }
};

// Holds what some classes add to KL(p, M) and KL(q, M).
template <typename A>
struct MixtureSums {
  A student;
  A teacher;

  PDS_INLINE void merge(MixtureSums other) {
    student += other.student;
    teacher += other.teacher;
  }
};

// Holds a row's divergence, and then what its gradient needs. All are 0 for an ignored row.
// DIVERGENCE_WIDTH in pydevsync/_backends/interface.py is the number of fields.
template <typename A>
struct DivergenceRow {
  A value;
  A student_max;  // unscaled, as is the next
  A teacher_max;
  A student_log_sum;
  A teacher_log_sum;
  A log_sum_gap;  // the first of those less the second, from before they were rounded
  A center;       // R or K
};

// Returns whether the teacher is the first of the KlSums.
PDS_INLINE bool teacher_is_first(const TokenProblem& p) { return p.beta == 0; }
PDS_INLINE bool has_mixture(const TokenProblem& p) { return p.beta != 0 && p.beta != 1; }

// Raises a negative value to zero. Rounding can leave a divergence just below zero. A NaN stays.
PDS_INLINE double clamp_to_zero(double value) { return value < 0 ? 0 : value; }

// Returns a row's results from the sums over all of its classes. With a mixture, `finish_mixture`
// must follow.
template <typename A, typename Sum>
PDS_INLINE DivergenceRow<A> finish_kl(const TokenProblem& p, const KlSums<Sum>& sums) {
  const double first_log_sum = log_sum_of(sums.first.max, sums.first.rest);
  const double second_log_sum = log_sum_of(sums.second.max, sums.second.rest);
  const double kl = sums.cross / (1.0 + sums.first.rest) - (first_log_sum - second_log_sum);
  const bool teacher_first = teacher_is_first(p);
  const double student_log_sum = teacher_first ? second_log_sum : first_log_sum;
  const double teacher_log_sum = teacher_first ? first_log_sum : second_log_sum;
  DivergenceRow<A> row;
  row.value = static_cast<A>(clamp_to_zero(kl));
  row.student_max = static_cast<A>(teacher_first ? sums.second.max : sums.first.max);
  row.teacher_max = static_cast<A>(teacher_first ? sums.first.max : sums.second.max);
  row.student_log_sum = static_cast<A>(student_log_sum);
  row.teacher_log_sum = static_cast<A>(teacher_log_sum);
  row.log_sum_gap = static_cast<A>(student_log_sum - teacher_log_sum);
  row.center = static_cast<A>(kl);
  return row;
}

// Replaces the KL in `row` with the divergence through the mixture.
template <typename A, typename Sum>
PDS_INLINE void finish_mixture(const TokenProblem& p, MixtureSums<Sum> sums,
                               DivergenceRow<A>& row) {
  row.value = static_cast<A>(clamp_to_zero(p.beta * sums.teacher + (1 - p.beta) * sums.student));
  row.center = static_cast<A>(sums.student);
}

// Holds exp(x) and expm1(x).
template <typename V>
struct ExpAndLessOne {
  V exp;
  V less_one;
};

// Evaluates the formulas above for single classes of one row. Each method takes the student's and
// the teacher's unscaled value.
//
// `Math::Value` is A or a vector of A. For x <= 0, Math has exp(x), exp_and_less_one(x), and
// log_one_plus(x, sum), where `sum` is 1 + x with the digits that x lacks near -1.
template <typename A, typename Math>
class ClassFormulas {
  using V = typename Math::Value;

 public:
  PDS_INLINE ClassFormulas(const DivergenceRow<A>& row, A student_gain, A teacher_gain, double beta)
      : row_(row),
        student_gain_(student_gain),
        teacher_gain_(teacher_gain),
        teacher_weight_(static_cast<A>(beta)),
        student_weight_(static_cast<A>(1 - beta)) {}

  PDS_INLINE V forward_kl_gradient(V student, V teacher) const {
    const Pair pair = pair_of(student, teacher);
    const V smaller_less_larger = pair.larger * pair.ratio.less_one;
    return pair.log_ratio > 0 ? -smaller_less_larger : smaller_less_larger;
  }

  PDS_INLINE V reverse_kl_gradient(V student, V teacher) const {
    const V below = student_below(student);
    const V p = Math::exp(below - row_.student_log_sum);
    const V log_ratio = (below - teacher_below(teacher)) - row_.log_sum_gap;
    return p == 0 ? V{} : p * (log_ratio - row_.center);
  }

  PDS_INLINE MixtureSums<V> mixture_terms(V student, V teacher) const {
    const Mixed mixed = mixed_of(student, teacher);
    return {mixed.p * mixed.log_p_over_m, mixed.q * mixed.log_q_over_m};
  }

  PDS_INLINE V mixture_gradient(V student, V teacher) const {
    const Mixed mixed = mixed_of(student, teacher);
    return student_weight_ * mixed.p * (mixed.log_p_over_m - row_.center);
  }

 private:
  struct Pair {
    V log_ratio;             // log(p / q)
    V log_smaller_ratio;     // -|log(p / q)|
    V larger;                // of p and q
    ExpAndLessOne<V> ratio;  // of the smaller to the larger
  };

  struct Mixed {
    V p;
    V q;
    V log_p_over_m;
    V log_q_over_m;
  };

  PDS_INLINE V student_below(V r) const { return (r - row_.student_max) * student_gain_; }
  PDS_INLINE V teacher_below(V r) const { return (r - row_.teacher_max) * teacher_gain_; }

  // Compares p with q. It divides the smaller by the larger, so that no exponential overflows.
  PDS_INLINE Pair pair_of(V student, V teacher) const {
    const V of_student = clamp_depth<A>(student_below(student));
    const V of_teacher = clamp_depth<A>(teacher_below(teacher));
    const V log_ratio = (of_student - of_teacher) - row_.log_sum_gap;
    const V log_smaller_ratio = log_ratio > 0 ? -log_ratio : log_ratio;
    const V log_larger =
        log_ratio > 0 ? of_student - row_.student_log_sum : of_teacher - row_.teacher_log_sum;
    return {log_ratio, log_smaller_ratio, Math::exp(log_larger),
            Math::exp_and_less_one(log_smaller_ratio)};
  }

  // Returns p and q, and the logarithm of each one's ratio to the mixture M.
  PDS_INLINE Mixed mixed_of(V student, V teacher) const {
    const Pair pair = pair_of(student, teacher);
    const auto student_leads = pair.log_ratio > 0;
    const V of_student = student_weight_ - V{};
    const V of_teacher = teacher_weight_ - V{};
    const V larger_weight = student_leads ? of_student : of_teacher;
    const V smaller_weight = student_leads ? of_teacher : of_student;
    const V log_m_over_larger = Math::log_one_plus(smaller_weight * pair.ratio.less_one,
                                                   larger_weight + smaller_weight * pair.ratio.exp);
    const V smaller = pair.larger * pair.ratio.exp;
    return {student_leads ? pair.larger : smaller, student_leads ? smaller : pair.larger,
            (student_leads ? V{} : pair.log_smaller_ratio) - log_m_over_larger,
            (student_leads ? pair.log_smaller_ratio : V{}) - log_m_over_larger};
  }

  DivergenceRow<A> row_;
  A student_gain_;
  A teacher_gain_;
  A teacher_weight_;
  A student_weight_;
};

}  // namespace pydevsync
