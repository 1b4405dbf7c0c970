// Declares the virtual accelerators, whose memory is host memory tagged with a device index.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include "kind.h"
#include "machine.h"

namespace pydevsync::testing {

// Returns the device's index, or the current one if it names none. Throws if there is no such
// device.
c10::DeviceIndex index_of(c10::Device device);
// Returns the calling thread's current stream on the device.
Stream current_stream(c10::Device device);

// Returns the model's name for one of torch's streams.
inline Stream model_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

// Returns whether this is a forked child, in which the model's lock may be held by a thread that no
// longer exists.
bool is_forked();
// Throws in a forked child, as CUDA does.
void refuse_after_fork();

}  // namespace pydevsync::testing
