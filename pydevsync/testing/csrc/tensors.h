#pragma once

#include <ATen/core/Tensor.h>

#include "devices.h"

namespace pydevsync::testing {

// A CPU tensor over the same memory.
at::Tensor host_view(const at::Tensor& tensor);

// Tells the model that the tensor's current stream reads or writes it.
void touch(const at::Tensor& tensor, bool write);

}  // namespace pydevsync::testing
