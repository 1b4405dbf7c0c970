#include <map>
#include <mutex>

#include "cuda/barriers.h"

namespace pydevsync::cuda {
namespace {

// Events are never destroyed, because the driver may be gone by the time that statics are.
std::mutex pool_mutex;
std::map<int, std::vector<cudaEvent_t>> pool;

}  // namespace

Mark::Mark(Place place) : device_(place.device) {
  const DeviceGuard guard(device_);
  if (const std::lock_guard<std::mutex> lock(pool_mutex); !pool[device_].empty()) {
    event_ = pool[device_].back();
    pool[device_].pop_back();
  }
  if (!event_) check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming), "making an event");
  check(cudaEventRecord(event_, place.stream), "recording an event");
}

Mark::~Mark() {
  const std::lock_guard<std::mutex> lock(pool_mutex);
  pool[device_].push_back(event_);
}

void Mark::hold_back(Place place) const {
  // The device must be current, since a null handle means its default stream.
  const DeviceGuard guard(place.device);
  check(cudaStreamWaitEvent(place.stream, event_, 0), "making a stream wait");
}

void between_barriers(const std::vector<Place>& places, const std::function<void()>& work) {
  const Place home = places.at(0);
  for (size_t i = 1; i < places.size(); ++i) Mark(places[i]).hold_back(home);
  const auto leave = [&] {
    if (places.size() == 1) return;
    const Mark done(home);
    for (size_t i = 1; i < places.size(); ++i) done.hold_back(places[i]);
  };
  try {
    const DeviceGuard guard(home.device);
    work();
    leave();
  } catch (...) {
    leave();
    throw;
  }
}

void copy_between(Place to, Place from, const std::vector<CopyJob>& jobs) {
  between_barriers({from, to}, [&] {
    for (const CopyJob& job : jobs) {
      check(cudaMemcpyPeerAsync(job.to.data, to.device, job.from.data, from.device,
                                job.count * size_of_code(job.to_code), from.stream),
            "copying between devices");
    }
  });
}

}  // namespace pydevsync::cuda
