// Declares the random number generators of the virtual devices. torch's CPU kernels do the drawing.
#pragma once

#include <ATen/core/Generator.h>

namespace pydevsync::testing {

at::Generator new_generator(c10::DeviceIndex device);
const at::Generator& default_generator(c10::DeviceIndex device);

// Returns the CPU generator that serves one operator on `device`, which was given `generator` or
// none.
at::Generator host_generator(const std::optional<at::Generator>& generator, c10::Device device);

}  // namespace pydevsync::testing
