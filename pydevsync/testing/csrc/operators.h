// Declares the fallback that runs an operator on a virtual device with torch's CPU kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace pydevsync::testing {

// Returns the names, as in "aten::add.out", of torch's operators that have a kernel of their own
// for `key`.
std::vector<std::string> aten_operators_with(c10::DispatchKey key);

// Runs the operator's kernel for `host_key` on CPU views, and puts the results on the device.
void run_host_kernel(const c10::OperatorHandle& op, c10::DispatchKey host_key,
                     torch::jit::Stack* stack);

}  // namespace pydevsync::testing
