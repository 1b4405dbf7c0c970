// Virtual accelerators "virt:0" and up: host memory tagged with a device index.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

#include "machine.h"

namespace pydevsync::testing {

constexpr auto kVirt = c10::DeviceType::PrivateUse1;

// The device's index, or the current one if it names none. Throws if there is no such device.
c10::DeviceIndex index_of(c10::Device device);
Stream current_stream(c10::Device device);
void refuse_after_fork();

c10::Allocator* device_allocator();
void resize_storage(const c10::Storage& storage, size_t bytes);

// The CPU generator that draws for a generator of a virtual device.
at::Generator host_generator(const at::Generator& generator);

}  // namespace pydevsync::testing
