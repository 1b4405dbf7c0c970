// Implements what torch asks of an accelerator: the current device, streams, events and its hooks.
#include "devices.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <chrono>

#include "generators.h"
#include "memory.h"

namespace pydevsync::testing {
namespace {

std::atomic<int> device_count{0};
bool forked = false;
thread_local c10::DeviceIndex current_device_index = 0;
thread_local c10::StreamId current_streams[kMaxDevices] = {};
std::atomic<int64_t> next_stream{1};

// Work runs at once, so an event has passed when it is recorded.
struct Event {
  std::chrono::steady_clock::time_point recorded;
};

// Keeps each thread's current device and streams, and reports events and waits to the model.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kDeviceType, index_of(device)), id);
  }
  c10::DeviceType type() const override { return kDeviceType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kDeviceType, current_device_index}; }
  void setDevice(c10::Device device) const override { current_device_index = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index() && device.index() < device_count) current_device_index = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device old = getDevice();
    setDevice(device);
    return old;
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_stream(device).id);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream(device, next_stream++);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    const c10::Stream old = getStream(next.device());
    current_streams[next.device_index()] = next.id();
    return old;
  }
  // Older torch has no such function to override.
  void* getStreamNativeHandle(const c10::Stream s) const { return reinterpret_cast<void*>(s.id()); }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& s) const override {
    device_allocator()->recordStream(data, s);
  }

  void record(void** event, const c10::Stream& s, c10::DeviceIndex device,
              c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == s.device_index(), "Event device index ", int{device},
                " does not match recording stream's device index ", int{s.device_index()}, ".");
    if (!*event) *event = new Event;
    static_cast<Event*>(*event)->recorded = std::chrono::steady_clock::now();
    pds_machine()->record(*event, model_of(s));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (!forked) pds_machine()->forget(event);
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& s) const override {
    const Stream waiter = model_of(s);
    pds_machine()->wait(&waiter, event);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto elapsed = static_cast<Event*>(end)->recorded - static_cast<Event*>(start)->recorded;
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void* event) const override { pds_machine()->wait(nullptr, event); }
  void synchronizeStream(const c10::Stream& s) const override {
    pds_machine()->synchronize(model_of(s));
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    pds_machine()->synchronize_device(index_of({kDeviceType, device}));
  }
};

// Implements the accelerator hooks that both kinds of virtual device have.
template <typename Interface>
struct CommonHooks : Interface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device_index; }
  void setCurrentDevice(c10::DeviceIndex device) const override {
    current_device_index = index_of({kDeviceType, device});
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* address) const override {
    return !forked && pds_machine()->find(address).device == kHost;
  }
  c10::Device getDeviceFromPtr(void* address) const override {
    const Allocation block = pds_machine()->find(address);
    TORCH_CHECK(block.range.data && block.device != kHost, "The pointer is on no virtual device.");
    return c10::Device(kDeviceType, block.device);
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(device);
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(device);
  }
};

#ifdef PDS_CUDA
// torch looks this class up by its name, once, while it is being imported.
struct CUDAHooks final : CommonHooks<at::CUDAHooksInterface> {
  explicit CUDAHooks(auto...) {}
  void init() const override {}
  bool hasCUDA() const override { return device_count > 0; }
  int getNumGPUs() const override { return device_count; }
  c10::DeviceIndex current_device() const override { return current_device_index; }
  c10::Allocator* getCUDADeviceAllocator() const override { return device_allocator(); }
  void deviceSynchronize(c10::DeviceIndex device) const override {
    Guard().synchronizeDevice(device);
  }
  std::string showConfig() const override { return "  - CUDA: virtual GPUs of pydevsync\n"; }
};

using at::CUDAHooksRegistry;
using at::RegistererCUDAHooksRegistry;
REGISTER_CUDA_HOOKS(CUDAHooks);

// torch allows one accelerator in a process, so on a Mac these hooks hide Apple's.
struct NoMps final : at::MPSHooksInterface {
  explicit NoMps(auto...) {}
};

using at::MPSHooksRegistry;
using at::RegistererMPSHooksRegistry;
C10_REGISTER_TYPED_CLASS_WITH_PRIORITY(MPSHooksRegistry, "MPSHooks", c10::REGISTRY_PREFERRED, NoMps)
#else
struct Hooks final : CommonHooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
} hooks;

[[maybe_unused]] const bool hooks_are_registered = [] {
  at::RegisterPrivateUse1HooksInterface(&hooks);
  return true;
}();
#endif

// Autograd makes its device threads once, at the first backward pass, and offers no way to ask
// whether it has. A subclass may name the members that tell.
struct Autograd : torch::autograd::Engine {
  static bool serves_every_device() {
    Engine& engine = get_default_engine();
    (engine.*&Autograd::initialize_device_threads_pool)();
    return (engine.*&Autograd::device_ready_queues_).size() >= kMaxDevices;
  }
};

PDS_REGISTER_GUARD(PDS_KEY, Guard);

}  // namespace

c10::DeviceIndex index_of(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : current_device_index;
  TORCH_CHECK(index < device_count, kIsCuda ? "CUDA error: " : "", "invalid device ordinal ",
              int{index}, ": there are ", device_count.load(), " virtual devices");
  return index;
}

Stream current_stream(c10::Device device) {
  const c10::DeviceIndex index = index_of(device);
  return {index, current_streams[index]};
}

bool is_forked() { return forked; }

void refuse_after_fork() {
  TORCH_CHECK(!forked || !kIsCuda, "Cannot re-initialize CUDA in forked subprocess. To use CUDA ",
              "with multiprocessing, you must use the 'spawn' start method");
  TORCH_CHECK(!forked, "Cannot use virtual devices in a forked subprocess, as with CUDA. ",
              "Use the 'spawn' start method.");
}

PDS_EXPORT void pds_set_device_count(int count) { device_count = count; }

PDS_EXPORT int pds_device_count() { return device_count; }

PDS_EXPORT bool pds_start_autograd() { return Autograd::serves_every_device(); }

PDS_EXPORT void pds_refuse_later_forks() {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
}

PDS_EXPORT bool pds_forked() { return forked; }

}  // namespace pydevsync::testing
