// Records what a driver would have been asked to queue, in order. _timeline.py replays it.
#pragma once

#include <cstdint>
#include <thread>
#include <vector>

#include "machine.h"

namespace pydevsync::testing {

// Says what an entry records. _timeline.py has the same numbers.
enum class Step : int64_t {
  kProduct,             // `amount` multiply-adds
  kCopy,                // `amount` bytes, from `source` to `target`
  kRecord,              // the event numbered `amount`
  kWait,                // the stream waits for that event
  kHostWaitsForEvent,   // the thread waits for that event
  kHostWaitsForStream,  // the thread waits for the stream
  kHostWaitsForDevice,  // the thread waits for every stream of the device
};

// Holds one step. _timeline.py reads its fields in this order.
struct Entry {
  Step step;
  int64_t by_caller;  // whether the thread is the one that opened the journal
  int64_t thread;
  int64_t device;
  int64_t stream;
  int64_t amount;
  int64_t source;
  int64_t target;
};

// Collects entries while it is open. The model's lock guards it.
class Journal {
 public:
  bool is_open() const { return open_; }

  void open() {
    entries_ = {};
    caller_ = std::this_thread::get_id();
    open_ = true;
  }

  const std::vector<Entry>& close() {
    open_ = false;
    return entries_;
  }

  void add(Step step, Stream stream, int64_t amount = 0, int source = 0, int target = 0) {
    if (!open_) return;
    thread_local const int64_t thread = threads_++;
    const bool by_caller = std::this_thread::get_id() == caller_;
    entries_.push_back({step, by_caller, thread, stream.device, stream.id, amount, source, target});
  }

 private:
  bool open_ = false;
  int64_t threads_ = 0;
  std::thread::id caller_;
  std::vector<Entry> entries_;
};

}  // namespace pydevsync::testing
