// Implements error checks and the device guard on the CUDA runtime and driver.
#include <dlfcn.h>

#include "cuda/runtime.h"

namespace pydevsync::cuda {
namespace {

// Holds the two driver calls that the runtime does not offer. The driver is found at run time, so
// the module loads on a machine that has none.
struct Driver {
  int (*get_context)(void**);
  int (*set_context)(void*);
};

const Driver& driver() {
#ifdef PDS_EMULATOR
  static const Driver found{cuCtxGetCurrent, cuCtxSetCurrent};
#else
  static const Driver found = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw std::runtime_error("the NVIDIA driver (libcuda.so.1) is not installed");
    return Driver{reinterpret_cast<int (*)(void**)>(dlsym(library, "cuCtxGetCurrent")),
                  reinterpret_cast<int (*)(void*)>(dlsym(library, "cuCtxSetCurrent"))};
  }();
#endif
  return found;
}

// why_unusable looks this kernel up, which loads the module's code on a device.
__global__ void nothing() {}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error("CUDA error " + std::to_string(status) + " while " + action + ": " +
                           cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) : previous_(nullptr) {
  driver().get_context(&previous_);
  check(cudaSetDevice(device), "selecting the device");
  // torch takes a thread without a context to be on device 0, and so never gives it one for that
  // device. Its own kernels leave one behind, which cuBLAS relies on, so ours must too.
  if (!previous_ && device == 0) driver().get_context(&previous_);
}

DeviceGuard::~DeviceGuard() { driver().set_context(previous_); }

std::string why_unusable(int device) {
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(nothing)),
          "loading the kernels");
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

}  // namespace pydevsync::cuda
