// Evaluates the functions of simd_math.h on arrays, so that tests can measure their errors on each
// instruction set, as they were compiled for the kernels.
#include "cpu/kernels.h"
#include "cpu/simd_math.h"

namespace pydevsync::cpu::PDS_ISA {
namespace {

template <typename A>
PDS_INLINE Vec<A> evaluate(MathFunction function, Vec<A> x) {
  switch (function) {
    case MathFunction::kExp2:
      return exp2_nonpositive<A>(x);
    case MathFunction::kExp:
      return exp_nonpositive<A>(x);
    case MathFunction::kLog1p:
      return log_of_sum<A>(x, x + 1);
    default:
      return tanh_of<A>(x);
  }
}

template <typename A>
void evaluate_in_place(MathFunction function, A* values, int64_t size) {
  for (int64_t i = 0; i < size; i += kLanes<A>) {
    const int count = static_cast<int>(lesser<int64_t>(kLanes<A>, size - i));
    if (count == kLanes<A>) {
      store(values + i, evaluate<A>(function, load(values + i)));
    } else {
      store(values + i, evaluate<A>(function, load(values + i, count)), count);
    }
  }
}

}  // namespace

void sample_math(MathFunction function, DType dtype, void* values, int64_t size) {
  if (dtype == DType::kFloat64) {
    evaluate_in_place(function, static_cast<double*>(values), size);
  } else {
    evaluate_in_place(function, static_cast<float*>(values), size);
  }
}

}  // namespace pydevsync::cpu::PDS_ISA
