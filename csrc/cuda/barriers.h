// Work on one stream that touches the memory of others. Only events order it: nothing spins, and
// the host does not wait.
#pragma once

#include <functional>
#include <vector>

#include "common/bulk.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// The present end of a stream's queue. A wait binds to an event's latest record, so no other
// thread may have the event until this is gone.
class RecordedEvent {
 public:
  explicit RecordedEvent(DeviceStream stream);
  RecordedEvent(const RecordedEvent&) = delete;
  ~RecordedEvent();

  // Makes the place's stream wait for this mark.
  void block(DeviceStream stream) const;

 private:
  int device_;
  cudaEvent_t event_ = nullptr;
};

// Queues `work` on the first place, after all that the others have queued and before all that they
// will. With n places that takes 3n - 2 calls. If `work` throws, the others still wait for it.
void between_barriers(const std::vector<DeviceStream>& streams, const std::function<void()>& work);

// Dense jobs without a cast, on the source's stream. It needs no peer access.
void copy_between(DeviceStream to, DeviceStream from, const std::vector<CopyJob>& jobs);

}  // namespace pydevsync::cuda
