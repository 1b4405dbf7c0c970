// Implements the allocators of the virtual devices, and the statistics that torch reports of them.
#include "memory.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <cstring>
#include <mutex>

#include "devices.h"

namespace pydevsync::testing {
namespace {

using c10::CachingDeviceAllocator::DeviceStats;

// Unwritten memory reads as NaN. Of a large block only the ends are poisoned, so that a program
// can reserve more than the host has, as transformers does before it loads a model.
constexpr size_t kPoisonedEnd = size_t{256} << 10;

// CUDA's caching allocator counts in multiples of 512 bytes.
constexpr size_t kGranule = kIsCuda ? 512 : 1;

size_t rounded_size(size_t bytes) { return (bytes + kGranule - 1) / kGranule * kGranule; }

// Counts what each device holds. Nothing is cached, so what is reserved is what is allocated.
struct Accounts {
  struct Account {
    DeviceStats stats;
    double fraction = 1;
    int64_t highest = 0;  // unlike the peak in `stats`, the program cannot reset it

    int64_t in_use() const { return stats.allocated_bytes[0].current; }

    // Calls function(stat, amount) on each statistic that an allocation of this size changes.
    template <typename Function>
    void for_each_stat(size_t bytes, Function function) {
      const size_t pool = bytes <= size_t{1} << 20 ? 1 : 2;  // the small or the large one
      for (const size_t index : {size_t{0}, pool}) {
        function(stats.allocation[index], 1);
        function(stats.active[index], 1);
        function(stats.segment[index], 1);
        function(stats.allocated_bytes[index], rounded_size(bytes));
        function(stats.active_bytes[index], rounded_size(bytes));
        function(stats.reserved_bytes[index], rounded_size(bytes));
        function(stats.requested_bytes[index], bytes);
      }
    }
  };

  std::mutex mutex;
  int64_t capacity = int64_t{16} << 30;
  Account devices[kMaxDevices];

  // Counts an allocation. On a virtual GPU that lacks the room, it throws torch's OutOfMemoryError.
  void charge(int device, size_t bytes) {
    const std::lock_guard lock(mutex);
    Account& account = devices[device];
    const int64_t allowed = capacity * account.fraction;
    const size_t free_bytes = std::max<int64_t>(allowed - account.in_use(), 0);
    if (kIsCuda && (bytes > free_bytes || rounded_size(bytes) > free_bytes)) {
      using c10::CachingAllocator::format_size;
      ++account.stats.num_ooms;
      TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                       format_size(bytes), ". GPU ", device, " has a total capacity of ",
                       format_size(capacity), " of which ", format_size(free_bytes),
                       " is free. It is a virtual GPU, whose size is set by --gpu-memory.");
    }
    account.for_each_stat(bytes, [](auto& stat, size_t amount) { stat.increase(amount); });
    account.highest = std::max(account.highest, account.in_use());
  }

  void refund(int device, size_t bytes) {
    const std::lock_guard lock(mutex);
    devices[device].for_each_stat(bytes, [](auto& stat, size_t amount) { stat.decrease(amount); });
  }

  template <typename Reset>
  void reset(int device, Reset reset_one) {
    const std::lock_guard lock(mutex);
    DeviceStats& stats = devices[device].stats;
    for (auto* pools : {&stats.allocation, &stats.active, &stats.segment, &stats.allocated_bytes,
                        &stats.active_bytes, &stats.reserved_bytes, &stats.requested_bytes}) {
      for (auto& stat : *pools) reset_one(stat);
    }
  }
};

// Never destroyed: tensors may outlive statics.
Accounts& accounts() {
  static Accounts* const instance = new Accounts;
  return *instance;
}

// Allocates host memory whose ends read as NaN, and tells the model of it.
void* allocate_poisoned(size_t bytes, Stream owner) {
  char* data = static_cast<char*>(c10::alloc_cpu(bytes));
  const size_t end = std::min(bytes, kPoisonedEnd);
  std::memset(data, 0xFF, end);
  const size_t rest = std::min(bytes - end, kPoisonedEnd);
  std::memset(data + bytes - rest, 0xFF, rest);
  pds_machine()->allocated({data, bytes}, owner);
  return data;
}

// Frees device or pinned memory, except in a forked child.
void release(void* data) {
  if (!data || is_forked()) return;
  const Allocation block = pds_machine()->find(data);
  if (block.device != kHost) accounts().refund(block.device, block.range.bytes);
  pds_machine()->freed(data);
  c10::free_cpu(data);
}

struct DeviceMemory final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    refuse_after_fork();
    const Stream stream = current_stream(kDeviceType);
    const c10::Device device(kDeviceType, stream.device);
    if (!bytes) return {nullptr, nullptr, release, device};
    accounts().charge(stream.device, bytes);
    try {
      void* data = allocate_poisoned(bytes, stream);
      return {data, data, release, device};
    } catch (const c10::Error&) {  // the host has less memory than the device
      accounts().refund(stream.device, bytes);
      throw;
    }
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    pds_machine()->record_stream(data.get(), model_of(stream));
  }
  DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    device = index_of({kDeviceType, device});
    const std::lock_guard lock(accounts().mutex);
    return accounts().devices[device].stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex device) override {
    accounts().reset(index_of({kDeviceType, device}), [](auto& stat) { stat.reset_accumulated(); });
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    accounts().reset(index_of({kDeviceType, device}), [](auto& stat) { stat.reset_peak(); });
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    const int64_t in_use = getDeviceStats(device).allocated_bytes[0].current;
    return {std::max<int64_t>(accounts().capacity - in_use, 0), accounts().capacity};
  }
};

struct PinnedMemory final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    refuse_after_fork();
    void* data = bytes ? allocate_poisoned(bytes, {kHost, 0}) : nullptr;
    return {data, data, release, c10::Device(at::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

DeviceMemory device_memory;
PinnedMemory pinned_memory;
REGISTER_ALLOCATOR(kDeviceType, &device_memory)

}  // namespace

c10::DeviceAllocator* device_allocator() { return &device_memory; }

c10::Allocator* pinned_allocator() { return &pinned_memory; }

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr resized = device_memory.allocate(bytes);
  if (const size_t kept = std::min(bytes, storage.nbytes())) {
    std::memcpy(resized.get(), storage.data(), kept);
  }
  storage.set_data_ptr_noswap(std::move(resized));
  storage.set_nbytes(bytes);
}

PDS_EXPORT void pds_set_capacity(int64_t bytes) { accounts().capacity = bytes; }

PDS_EXPORT void pds_set_memory_fraction(int device, double fraction) {
  const std::lock_guard lock(accounts().mutex);
  accounts().devices[device].fraction = fraction;
}

PDS_EXPORT double pds_memory_fraction(int device) {
  const std::lock_guard lock(accounts().mutex);
  return accounts().devices[device].fraction;
}

PDS_EXPORT int64_t pds_highest_memory(int device) {
  const std::lock_guard lock(accounts().mutex);
  return accounts().devices[device].highest;
}

}  // namespace pydevsync::testing
