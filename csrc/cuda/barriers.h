// Orders work on one stream that touches the memory of others. Only events are used: nothing spins,
// and the host does not wait.
#pragma once

#include <functional>
#include <vector>

#include "common/bulk.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// Takes an event from a pool, and records it at the present end of a stream's queue. A wait binds
// to an event's latest record, so the event goes back to the pool only when this is destroyed.
class RecordedEvent {
 public:
  explicit RecordedEvent(DeviceStream stream);
  RecordedEvent(const RecordedEvent&) = delete;
  ~RecordedEvent();

  // Makes `stream` wait for this event.
  void block(DeviceStream stream) const;

 private:
  int device_;
  cudaEvent_t event_ = nullptr;
};

// Queues `work` on the first stream, after all that the others have queued and before all that they
// will. With n streams that takes 3n - 2 calls. If `work` throws, the others still wait for it.
void between_barriers(const std::vector<DeviceStream>& streams, const std::function<void()>& work);

// Queues dense jobs without a cast on the source's stream. It needs no peer access.
void copy_between(DeviceStream to, DeviceStream from, const std::vector<CopyJob>& jobs);

}  // namespace pydevsync::cuda
