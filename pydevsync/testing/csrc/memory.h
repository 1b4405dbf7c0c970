// The memory of the virtual devices, and pinned memory on the host.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

namespace pydevsync::testing {

c10::DeviceAllocator* device_allocator();
c10::Allocator* pinned_allocator();
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace pydevsync::testing
