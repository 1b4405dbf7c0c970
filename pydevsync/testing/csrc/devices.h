// Virtual accelerators: host memory tagged with a device index.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include "kind.h"
#include "machine.h"

namespace pydevsync::testing {

// The device's index, or the current one if it names none. Throws if there is no such device.
c10::DeviceIndex index_of(c10::Device device);
Stream current_stream(c10::Device device);

inline Stream model_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

// In a forked child the model's lock may be held by a thread that no longer exists.
bool is_forked();
void refuse_after_fork();

}  // namespace pydevsync::testing
