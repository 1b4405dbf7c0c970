// The two kinds of virtual device are these same sources, compiled twice. As "virt" they are
// torch's one custom back end. With -DPDS_CUDA they fill the place that a CPU build of torch leaves
// empty for CUDA, and are "cuda:0" and up.
#pragma once

#include <c10/core/DeviceType.h>
#include <c10/core/DispatchKey.h>

#ifdef PDS_CUDA
#define PDS_KEY CUDA
#else
#define PDS_KEY PrivateUse1
#endif

// torch's macros paste the key into a name, so one more macro must expand it first.
#define PDS_LIBRARY_IMPL(space, key, library) TORCH_LIBRARY_IMPL(space, key, library)
#define PDS_REGISTER_GUARD(key, Guard) C10_REGISTER_GUARD_IMPL(key, Guard)

namespace pydevsync::testing {

constexpr auto kDeviceType = c10::DeviceType::PDS_KEY;
constexpr auto kDispatchKey = c10::DispatchKey::PDS_KEY;
constexpr bool kIsCuda = kDeviceType == c10::DeviceType::CUDA;

}  // namespace pydevsync::testing
