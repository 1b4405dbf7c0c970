// Declares what CUDA does around an operator's kernel: which devices it accepts, and when the host
// waits.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace pydevsync::testing {

// Returns the one device of the operands. Throws torch's error if they have several.
c10::Device common_device(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args);

// Returns whether the host waits for the operator. On CUDA it does if the result, or its shape,
// depends on the data.
bool host_waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args);

// Returns the multiply-adds of a matrix product or convolution, and 0 for any other operator.
int64_t multiply_adds(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args,
                      c10::ArrayRef<c10::IValue> results);

}  // namespace pydevsync::testing
