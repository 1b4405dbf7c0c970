// What torch asks of an accelerator: memory, streams, events and generators.
#include "devices.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <torch/csrc/autograd/engine.h>

#include <atomic>
#include <cstring>

namespace pydevsync::testing {
namespace {

std::atomic<int> device_count{0};
bool forked = false;
thread_local c10::DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[kMaxDevices] = {};
std::atomic<int64_t> next_stream{1}, live[kMaxDevices], peak[kMaxDevices];

Stream model_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

void* allocate_poisoned(size_t bytes, Stream owner) {
  if (!bytes) return nullptr;
  void* data = c10::alloc_cpu(bytes);
  std::memset(data, 0xFF, bytes);  // unwritten memory reads as NaN
  pds_machine()->allocated({static_cast<char*>(data), bytes}, owner);
  return data;
}

void release(void* data) {
  // In a forked child the model's lock may be held by a thread that no longer exists.
  if (!data || forked) return;
  const Allocation block = pds_machine()->find(data);
  if (block.device != kHost) live[block.device] -= block.range.bytes;
  pds_machine()->freed(data);
  c10::free_cpu(data);
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    refuse_after_fork();
    const c10::Device device(kVirt, current_device);
    void* data = allocate_poisoned(bytes, current_stream(device));
    const int64_t now = live[current_device] += bytes;
    std::atomic<int64_t>& most = peak[current_device];
    for (int64_t old = most; old < now && !most.compare_exchange_weak(old, now);) {
    }
    return {data, data, release, device};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    pds_machine()->keep_for(data.get(), model_of(stream));
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    device = index_of({kVirt, device});
    stats.allocated_bytes[0].current = stats.reserved_bytes[0].current = live[device];
    stats.allocated_bytes[0].peak = stats.reserved_bytes[0].peak = peak[device];
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override {
    device = index_of({kVirt, device});
    peak[device] = live[device].load();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    constexpr size_t kTotal = size_t{16} << 30;
    return {kTotal - live[index_of({kVirt, device})], kTotal};
  }
} device_memory;

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    refuse_after_fork();
    void* data = allocate_poisoned(bytes, {kHost, 0});
    return {data, data, release, c10::Device(at::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
} pinned_memory;

struct Guard final : c10::impl::DeviceGuardImplInterface {
  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, c10::Device(kVirt, index_of(device)), id);
  }
  c10::DeviceType type() const override { return kVirt; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kVirt, current_device}; }
  void setDevice(c10::Device device) const override { current_device = index_of(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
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
    device_memory.recordStream(data, s);
  }

  void record(void** event, const c10::Stream& s, c10::DeviceIndex device,
              c10::EventFlag) const override {
    TORCH_CHECK(device == -1 || device == s.device_index(), "Event device index ", int{device},
                " does not match recording stream's device index ", int{s.device_index()}, ".");
    if (!*event) *event = new char;
    pds_machine()->record(*event, model_of(s));
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    if (!forked) pds_machine()->forget(event);
    delete static_cast<char*>(event);
  }
  void block(void* event, const c10::Stream& s) const override {
    const Stream waiter = model_of(s);
    pds_machine()->wait(&waiter, event);
  }
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const c10::Stream&) const override { return true; }
  void synchronizeEvent(void* event) const override { pds_machine()->wait(nullptr, event); }
  void synchronizeStream(const c10::Stream& s) const override {
    pds_machine()->synchronize(model_of(s));
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    pds_machine()->synchronize_device(index_of({kVirt, device}));
  }
};

struct Generator final : c10::GeneratorImpl {
  at::Generator host;

  Generator(c10::Device device, at::Generator host)
      : GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host(std::move(host)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }
  GeneratorImpl* clone_impl() const override { return new Generator(device_, host.clone()); }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return device_count > 0; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }
  void setCurrentDevice(c10::DeviceIndex device) const override { current_device = device; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* address) const override {
    return !forked && pds_machine()->find(address).device == kHost;
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override {
    return at::detail::getDefaultCPUGenerator();
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return at::make_generator<Generator>(c10::Device(kVirt, index_of({kVirt, device})),
                                         at::detail::createCPUGenerator());
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
} hooks;

// Autograd makes its device threads once, at the first backward pass, and offers no way to ask
// whether it has. A subclass may name the members that tell.
struct Autograd : torch::autograd::Engine {
  static bool serves_every_device() {
    Engine& engine = get_default_engine();
    (engine.*&Autograd::initialize_device_threads_pool)();
    return (engine.*&Autograd::device_ready_queues_).size() >= kMaxDevices;
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

[[maybe_unused]] const bool registered = [] {
  c10::SetAllocator(kVirt, &device_memory);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  return pthread_atfork(nullptr, nullptr, [] { forked = true; }) == 0;
}();

}  // namespace

c10::DeviceIndex index_of(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  TORCH_CHECK(index < device_count, "invalid device ordinal ", int{index}, ": there are ",
              device_count.load(), " virtual devices");
  return index;
}

Stream current_stream(c10::Device device) {
  const c10::DeviceIndex index = index_of(device);
  return {index, current_streams[index]};
}

void refuse_after_fork() {
  TORCH_CHECK(!forked, "Cannot use virtual devices in a forked subprocess, as with CUDA. ",
              "Use the 'spawn' start method.");
}

c10::Allocator* device_allocator() { return &device_memory; }

void resize_storage(const c10::Storage& storage, size_t bytes) {
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr fresh = device_memory.allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes())) {
    std::memcpy(fresh.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kVirt,
              "Expected a 'virt' device type for generator but found '", generator.device().type(),
              "'");
  return generator.get<Generator>()->host;
}

extern "C" void pds_set_device_count(int count) { device_count = count; }
extern "C" int pds_start_autograd() { return Autograd::serves_every_device(); }
extern "C" int pds_forked() { return forked; }

}  // namespace pydevsync::testing
