// Declares the allocators of the virtual devices' memory, and of pinned memory on the host.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Storage.h>

namespace pydevsync::testing {

c10::DeviceAllocator* device_allocator();
c10::Allocator* pinned_allocator();
// Moves a storage to a new allocation of this size, and keeps the bytes that fit.
void resize_storage(const c10::Storage& storage, size_t bytes);

}  // namespace pydevsync::testing
