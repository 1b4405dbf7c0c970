// Implements the emulated CUDA runtime, which reports its work to the model in
// pydevsync/testing/csrc/machine.h.
#include "emulator/runtime.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "emulator/fibers.h"
#include "machine.h"

using namespace pydevsync::testing;

struct EmulatedEvent {
  int device;
};

namespace {

Machine* machine;
thread_local int current_context = -1;  // the current device; a new thread has none
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<uint32_t> devices_used{0};
std::atomic<int> queueing_calls{0};
std::atomic<int> calls_until_failure{-1};
std::atomic<int> failure{0};

cudaError_t fail(cudaError_t status) {
  last_error = status;
  return status;
}

// Returns the current device, and records that it was used. As in CUDA, a call with no context
// makes one on device 0.
int current_device() {
  current_context = std::max(current_context, 0);
  devices_used |= 1u << current_context;
  return current_context;
}

// Runs one call of the runtime, unless a test has chosen it to fail.
template <typename Body>
cudaError_t call(Body body) {
  if (calls_until_failure >= 0 && calls_until_failure-- == 0) {
    return fail(static_cast<cudaError_t>(failure.load()));
  }
  const cudaError_t status = body();
  return status == cudaSuccess ? status : fail(status);
}

Stream stream_of(cudaStream_t handle) {
  const auto bits = reinterpret_cast<intptr_t>(handle);
  return bits ? Stream{static_cast<int>(bits & 0xff) - 1, bits >> 8} : Stream{current_device(), 0};
}

// Holds the extent of a kernel's reads, or of its writes, in one allocation.
struct Extent {
  bool link_works;
  const char* first = nullptr;
  const char* end = nullptr;  // null until the first access
};

// Records what the running kernel has done to one allocation.
struct Footprint {
  Allocation block;
  Extent reads;
  Extent writes;
};

std::vector<Footprint> footprints;
cudaError_t kernel_status;

std::mutex launched_mutex;
std::set<const void*> launched;

}  // namespace

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t status) {
  switch (status) {
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorIllegalAddress:
      return "an illegal memory access was encountered";
    case cudaErrorMisalignedAddress:
      return "misaligned address";
    case cudaErrorLaunchFailure:
      return "threads wait at a barrier or shuffle that others never reach";
    default:
      return "injected error";
  }
}

cudaError_t cudaSetDevice(int device) {
  return call([&] {
    current_context = device;
    current_device();
    return cudaSuccess;
  });
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) {
  return call([] { return cudaSuccess; });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return call([&] {
    *event = new EmulatedEvent{current_device()};
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return call([&] {
    if (event->device != stream_of(stream).device) return cudaErrorInvalidResourceHandle;
    ++queueing_calls;
    machine->record(event, stream_of(stream));
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return call([&] {
    ++queueing_calls;
    const Stream waiter = stream_of(stream);
    machine->wait(&waiter, event);
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device,
                                size_t bytes, cudaStream_t stream) {
  return call([&] {
    if (machine->find(to).device != to_device || machine->find(from).device != from_device) {
      return cudaErrorIllegalAddress;
    }
    ++queueing_calls;
    const Range written{static_cast<char*>(to), bytes};
    machine->access(stream_of(stream), {static_cast<const char*>(from), bytes}, false);
    machine->access(stream_of(stream), written, true);
    std::memcpy(to, from, bytes);
    if (from_device != to_device) {
      machine->copied(stream_of(stream), from_device, to_device, written, bytes);
    }
    return cudaSuccess;
  });
}

int cuCtxGetCurrent(void** out) {
  *out = reinterpret_cast<void*>(intptr_t{current_context} + 1);
  return 0;
}

int cuCtxSetCurrent(void* handle) {
  current_context = static_cast<int>(reinterpret_cast<intptr_t>(handle)) - 1;
  return 0;
}

namespace pydevsync::emulator {

cudaError_t launch(unsigned blocks, unsigned threads, cudaStream_t handle,
                   const std::function<void()>& kernel) {
  static std::mutex one_grid_at_a_time;
  return call([&] {
    const Stream stream = stream_of(handle);
    if (stream.device != current_device()) return cudaErrorInvalidResourceHandle;
    ++queueing_calls;
    const std::lock_guard lock(one_grid_at_a_time);
    footprints.clear();
    kernel_status = cudaSuccess;
    if (!run_grid(blocks, threads, kernel)) return cudaErrorLaunchFailure;
    for (const Footprint& footprint : footprints) {
      for (const bool write : {false, true}) {
        const Extent& extent = write ? footprint.writes : footprint.reads;
        if (!extent.end) continue;
        const size_t bytes = extent.end - extent.first;
        machine->access(stream, {extent.first, bytes}, write);
      }
    }
    return kernel_status;
  });
}

void note_launch(const void* kernel) {
  const std::lock_guard lock(launched_mutex);
  launched.insert(kernel);
}

bool access(const void* address, size_t bytes, size_t alignment, bool write) {
  const char* first = static_cast<const char*>(address);
  if (reinterpret_cast<uintptr_t>(address) % alignment) kernel_status = cudaErrorMisalignedAddress;
  const auto holds = [&](const Footprint& footprint) {
    const Range range = footprint.block.range;
    return range.data <= first && first + bytes <= range.data + range.bytes;
  };
  auto footprint = std::find_if(footprints.rbegin(), footprints.rend(), holds);
  if (footprint == footprints.rend()) {
    const Allocation block = machine->find(address);
    const int owner = block.device;
    const bool local = owner == current_context || owner == kHost;
    if (!holds({block, {}, {}}) || !(local || machine->peer_enabled(current_context, owner))) {
      kernel_status = cudaErrorIllegalAddress;
      return true;  // so that AddressSanitizer sees the access too
    }
    const bool reads_work = local || !machine->peer_faulty(owner, current_context);
    const bool writes_work = local || !machine->peer_faulty(current_context, owner);
    footprints.push_back({block, {reads_work}, {writes_work}});
    footprint = footprints.rbegin();
  }
  Extent& extent = write ? footprint->writes : footprint->reads;
  extent.first = extent.end ? std::min(extent.first, first) : first;
  extent.end = std::max(extent.end, first + bytes);
  return extent.link_works;
}

}  // namespace pydevsync::emulator

// tests/support/emulator.py and the tests call these controls through ctypes.
extern "C" {
#pragma GCC visibility push(default)

void pds_attach(Machine* model) { machine = model; }
void pds_set_order(int order) { pydevsync::emulator::order = pydevsync::emulator::Order{order}; }
int pds_current_context() { return current_context; }
int pds_last_error() { return last_error; }

// Both count from the previous call. The second counts records, waits, copies and launches.
uint32_t pds_take_devices_used() { return devices_used.exchange(0); }
int pds_take_queueing_calls() { return queueing_calls.exchange(0); }

// Returns whether the kernel function at this address was launched since the previous question
// about it.
int pds_take_launched(const void* kernel) {
  const std::lock_guard lock(launched_mutex);
  return static_cast<int>(launched.erase(kernel));
}

// Makes the call after the next `calls` return `status`. Returns whether the last one happened.
int pds_fail_after(int calls, int status) {
  failure = status;
  return calls_until_failure.exchange(calls) < 0;
}

#pragma GCC visibility pop
}
