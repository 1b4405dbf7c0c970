// Declares the part of the CUDA runtime that csrc/cuda calls. It runs on the model behind the
// virtual devices, and refuses what CUDA refuses: a stream or event of another device, or memory
// that is not mapped.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

enum cudaError_t : int {
  cudaSuccess = 0,
  cudaErrorInvalidResourceHandle = 400,
  cudaErrorIllegalAddress = 700,
  cudaErrorMisalignedAddress = 716,
  cudaErrorLaunchFailure = 719,
};

// A handle is (id << 8 | device + 1), or null for the current device's default stream.
using cudaStream_t = struct EmulatedStream*;
using cudaEvent_t = struct EmulatedEvent*;
struct cudaFuncAttributes {};
constexpr unsigned cudaEventDisableTiming = 2;

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaSetDevice(int device);
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags);
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream);
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags);
cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t bytes, cudaStream_t stream);
int cuCtxGetCurrent(void** context);
int cuCtxSetCurrent(void* context);

namespace pydevsync::emulator {

// Runs a grid at once, and then tells the model which memory it read and wrote on `stream`.
cudaError_t launch(unsigned blocks, unsigned threads, cudaStream_t stream,
                   const std::function<void()>& kernel);

// Remembers that this kernel function was launched, so that a test can find those that were not.
void note_launch(const void* kernel);

// Checks and records a kernel's load or store. Returns false if the bytes cross a faulty link and
// are lost.
bool access(const void* address, size_t bytes, size_t alignment, bool write);

}  // namespace pydevsync::emulator
