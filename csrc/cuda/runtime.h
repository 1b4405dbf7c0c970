// Reports CUDA errors, selects the current device, and launches kernels.
#pragma once

#include <stdexcept>
#include <string>

#include "cuda/device.h"

namespace pydevsync::cuda {

constexpr int kThreads = 256;

// Names a stream together with its device, since the null handle is a stream of every device.
struct DeviceStream {
  int device;
  cudaStream_t handle;
};

// If `status` is an error, clears the thread's last error and throws std::runtime_error.
void check(cudaError_t status, const char* action);

// Makes a device current, and afterwards restores the driver's context, even a null one.
// Restoring with cudaSetDevice would create a context on GPU 0 from a new thread.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* previous_;
};

struct BlockShape {
  int threads = kThreads;
  int shared_bytes = 0;  // dynamic
};

// Queues `blocks` blocks. The stream's device must be current.
template <typename Args>
void launch(void (*kernel)(Args), int64_t blocks, cudaStream_t stream, const Args& args,
            BlockShape shape = {}) {
  static_assert(sizeof(Args) <= 4096, "larger arguments need CUDA 12.1 and driver 530");
  if (blocks > INT32_MAX) throw std::length_error("a launch needs more than 2^31 - 1 blocks");
  if (blocks == 0) return;
  check(launch_kernel(kernel, static_cast<unsigned>(blocks), shape.threads, shape.shared_bytes,
                      stream, args),
        "launching a kernel");
}

// Returns why the kernels cannot run on this device, or "" if they can. It queues no work.
std::string why_unusable(int device);

}  // namespace pydevsync::cuda
