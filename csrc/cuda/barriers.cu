// Implements the ordering of streams with a pool of CUDA events.
#include <map>
#include <mutex>

#include "cuda/barriers.h"

namespace pydevsync::cuda {
namespace {

// Events are never destroyed, because the driver may be gone by the time that statics are.
std::mutex pool_mutex;
std::map<int, std::vector<cudaEvent_t>> pool;

}  // namespace

RecordedEvent::RecordedEvent(DeviceStream stream) : device_(stream.device) {
  const DeviceGuard guard(device_);
  if (const std::lock_guard<std::mutex> lock(pool_mutex); !pool[device_].empty()) {
    event_ = pool[device_].back();
    pool[device_].pop_back();
  }
  if (!event_) check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "making an event");
  check(cudaEventRecord(event_, stream.handle), "recording an event");
}

RecordedEvent::~RecordedEvent() {
  const std::lock_guard<std::mutex> lock(pool_mutex);
  pool[device_].push_back(event_);
}

void RecordedEvent::block(DeviceStream stream) const {
  // The device must be current, since a null handle means its default stream.
  const DeviceGuard guard(stream.device);
  check(cudaStreamWaitEvent(stream.handle, event_, 0), "making a stream wait");
}

void between_barriers(const std::vector<DeviceStream>& streams, const std::function<void()>& work) {
  const DeviceStream primary = streams.at(0);
  for (size_t i = 1; i < streams.size(); ++i) RecordedEvent(streams[i]).block(primary);
  const auto queue_exit_barrier = [&] {
    if (streams.size() == 1) return;
    const RecordedEvent done(primary);
    for (size_t i = 1; i < streams.size(); ++i) done.block(streams[i]);
  };
  try {
    const DeviceGuard guard(primary.device);
    work();
    queue_exit_barrier();
  } catch (...) {
    queue_exit_barrier();
    throw;
  }
}

void copy_between(DeviceStream to, DeviceStream from, const std::vector<CopyJob>& jobs) {
  between_barriers({from, to}, [&] {
    for (const CopyJob& job : jobs) {
      check(cudaMemcpyPeerAsync(job.to.data, to.device, job.from.data, from.device,
                                job.count * size_of_code(job.to_code), from.handle),
            "copying between devices");
    }
  });
}

}  // namespace pydevsync::cuda
