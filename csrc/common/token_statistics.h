// Defines the statistics of one token's logits, and their gradient.
//
// With d = z - max z and e = exp(d), the sums of a row give
//
//   log_prob = d[label] - log(1 + rest)          logsumexp = max z + log(1 + rest)
//   entropy  = log(1 + rest) - depth / (1 + rest)
//   log_sum_squares = log(1 + squares) - 2 log(1 + rest)
//
// pydevsync/_backends/token_formulas.py states the same in torch.
#pragma once

#include "common/tokens.h"

namespace pydevsync {

// Holds what some of a row's classes add to its statistics.
template <typename A>
struct TokenSums {
  A gain;     // of the Scaling
  A max;      // of the unscaled values
  A rest;     // the sum of e over all classes but `top`
  A squares;  // the sum of e e over the same classes
  A depth;    // the sum of e d
  A mean;     // the sum of the unscaled values, each divided by the length of the row
  int top;    // the first class that holds the maximum

  static PDS_INLINE TokenSums empty(A gain) {
    return {gain, static_cast<A>(-INFINITY), 0, 0, 0, 0, INT32_MAX};
  }

  // Adds `fall` to the d of every class in the sums.
  PDS_INLINE void shift_by(A fall) {
    const A rescale = exp_of(fall);
    depth = rescale * (depth + rest * fall);
    rest *= rescale;
    squares *= rescale * rescale;
  }

  PDS_INLINE void merge(TokenSums other) {
    const bool other_leads = other.max > max || (other.max == max && other.top < top);
    TokenSums lower = other_leads ? *this : other;
    if (other_leads) *this = other;
    lower.rest += 1;
    lower.squares += 1;
    lower.shift_by(clamp_depth<A>((lower.max - pivot_of(max)) * gain));
    add(lower);
  }

  // Adds sums that are relative to our maximum, and leave no class out.
  PDS_INLINE void add(const TokenSums& lower) {
    rest += lower.rest;
    squares += lower.squares;
    depth += lower.depth;
    mean += lower.mean;
  }
};

// Holds a row's results, and then what its gradient needs. All are 0 for an ignored row.
// TOKEN_FIELDS and TOKEN_WIDTH in pydevsync/_backends/interface.py describe the same layout.
template <typename A>
struct TokenRow {
  A log_prob;
  A entropy;
  A logsumexp;
  A mean_logit;
  A log_sum_squares;
  A argmax;  // exact, since a row has at most 2^24 classes
  A max;
  A rest;  // NaN for an invalid row, which makes its gradient NaN
  A squares;
  A depth;
};

// Holds the gradient that arrives for each differentiable result of a row.
template <typename A>
struct TokenFactors {
  A log_prob;
  A entropy;
  A logsumexp;
  A mean_logit;
  A log_sum_squares;
};

// Returns the class of a row's first NaN, or `otherwise`. As in torch, that is the row's argmax.
PDS_INLINE int first_nan_or(const LossProblem& p, int64_t row, int otherwise) {
  const int64_t offset = offset_of(p.rows, p.logits, row);
  for (int c = 0; c < p.classes; ++c) {
    const double logit = read_as<double>(p.logits.data, p.logits.dtype, offset + c * p.logits.step);
    if (logit != logit) return c;
  }
  return otherwise;
}

// Returns the results of a row that is not ignored, from the sums over all of its classes.
// `at_label` is the label's unscaled value, if the label is a class.
template <typename A, typename Sum>
PDS_INLINE TokenRow<A> finish_token_row(const LossProblem& p, int64_t row, TokenSums<Sum> sums,
                                        A at_label) {
  const bool bad_label = p.label_in(row, 0, p.classes) < 0;
  const double max = sums.max;
  const double gain = sums.gain;
  const double log_sum = bad_label ? NAN : log_sum_of(max, sums.rest);
  const bool is_valid = log_sum == log_sum;
  const int top = sums.top == INT32_MAX ? 0 : sums.top;
  TokenRow<A> result;
  result.log_prob = static_cast<A>((at_label - max) * gain - log_sum);
  result.entropy = static_cast<A>(log_sum - sums.depth / (1 + sums.rest));
  result.logsumexp = static_cast<A>(max * gain + log_sum);
  result.mean_logit = static_cast<A>(bad_label ? NAN : sums.mean * gain);
  result.log_sum_squares = static_cast<A>(log1p(static_cast<double>(sums.squares)) - 2 * log_sum);
  result.argmax = static_cast<A>(is_valid ? top : first_nan_or(p, row, top));
  result.max = static_cast<A>(max);
  result.rest = static_cast<A>(is_valid ? sums.rest : NAN);
  result.squares = static_cast<A>(sums.squares);
  result.depth = static_cast<A>(sums.depth);
  return result;
}

// The gradient for z of a row is e (base + per_depth d + per_exp e) + constant, and `on_label`
// more at the label. At the top class that would be a difference of numbers near 1, so its entry
// is `at_top`, which includes the label's part.
template <typename A>
struct TokenGradient {
  A base;
  A per_depth;
  A per_exp;
  A constant;
  A on_label;
  A at_top;

  PDS_INLINE TokenGradient(const TokenRow<A>& row, const TokenFactors<A>& factors, int64_t label,
                           int64_t classes) {
    const A top_probability = 1 / (1 + row.rest);
    const A from_others = factors.logsumexp + factors.entropy * row.depth * top_probability;
    per_depth = -factors.entropy * top_probability;
    per_exp = 2 * factors.log_sum_squares / (1 + row.squares);
    base = (from_others - factors.log_prob - 2 * factors.log_sum_squares) * top_probability;
    constant = factors.mean_logit / static_cast<A>(classes);
    on_label = factors.log_prob;
    const A from_label = label == static_cast<int64_t>(row.argmax) ? row.rest : -1;
    const A from_squares = per_exp * (row.rest - row.squares);
    at_top = (on_label * from_label + from_others + from_squares) * top_probability + constant;
  }

  // Returns the gradient for z at an ordinary class. `below` is d after clamp_depth. Both arguments
  // may be vectors.
  template <typename V>
  PDS_INLINE V of(V below, V e) const {
    return e * (base + per_depth * below + per_exp * e) + constant;
  }
};

}  // namespace pydevsync
