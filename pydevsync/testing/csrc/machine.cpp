// Implements the model that machine.h describes, and the controls that Python calls.
#include "machine.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "journal.h"

namespace pydevsync::testing {
namespace {

using Key = std::pair<int, int64_t>;
// A vector clock says, for each stream, how much of its work is known to have ended.
using Clock = std::map<Key, int64_t>;

Key key_of(Stream stream) { return {stream.device, stream.id}; }

std::string name_of(Key key) {
  return "stream " + std::to_string(key.second) + " of device " + std::to_string(key.first);
}

void merge(Clock& into, const Clock& other) {
  for (const auto& [key, time] : other) into[key] = std::max(into[key], time);
}

bool overlap(Range a, Range b) { return a.data < b.data + b.bytes && b.data < a.data + a.bytes; }

bool covers(Range a, Range b) { return a.data <= b.data && b.data + b.bytes <= a.data + a.bytes; }

// Records one read or write, at a time on its stream's clock.
struct Access {
  Key stream;
  int64_t time;
  Range range;
  bool write;

  bool ended_by(const Clock& clock) const {
    const auto known = clock.find(stream);
    return known != clock.end() && known->second >= time;
  }
};

// Holds a copy with pinned memory that the host has not waited for, and the bytes that it carries.
struct InFlight {
  Access access;
  std::string bytes;
};

// Holds an allocation's stream, and the accesses that a later one may still race with.
struct Block {
  size_t bytes;
  Stream owner;
  std::vector<Access> accesses;
  std::set<Key> recorded_streams;
};

// Says how copies between two devices fail. _controls.py has the same numbers.
enum class Fault : int { kNone = 0, kZeros = 1, kGarbage = 2, kFirstTime = 3, kNoPeerAccess = 4 };

// Counts copies and waits. _controls.py reads the fields in this order.
struct Counters {
  int64_t copies;
  int64_t bytes;
  int64_t direct_copies;
  int64_t host_waits;
  int64_t waits;
};

struct PairTraffic {
  int64_t copies;
  int64_t bytes;
};

int64_t number_of(const void* event) { return reinterpret_cast<int64_t>(event); }

// Implements Machine. One lock guards all of its state.
struct Model final : Machine {
  std::recursive_mutex mutex;
  std::map<const char*, Block> blocks;
  std::map<Key, Clock> clocks;
  std::map<const void*, Clock> events;
  Clock host;
  std::vector<InFlight> in_flight;
  bool checking = false;
  int64_t wait_to_drop = -1;
  std::string violations;
  Counters counters{};
  std::map<std::pair<int, int>, PairTraffic> pairs;
  Journal journal;
  Fault faults[kMaxDevices][kMaxDevices] = {};
  bool mapped[kMaxDevices][kMaxDevices] = {};

  // Returns the block that holds an address, or blocks.end().
  auto block_at(const void* address) {
    const char* byte = static_cast<const char*>(address);
    auto block = blocks.upper_bound(byte);
    if (block == blocks.begin()) return blocks.end();
    --block;
    return byte < block->first + block->second.bytes ? block : blocks.end();
  }

  // Returns a stream's clock. Whatever is queued now comes after all that the host has waited for.
  Clock& clock_of(Stream stream) {
    Clock& clock = clocks[key_of(stream)];
    merge(clock, host);
    return clock;
  }

  void report(const std::string& text) {
    if (violations.size() < 4096) violations += text + "\n";
  }

  // Ends the copies that `done` selects.
  template <typename Done>
  void finish_copies(Done done) {
    std::erase_if(in_flight, [&](const InFlight& copy) {
      if (!done(copy.access)) return false;
      char* data = const_cast<char*>(copy.access.range.data);
      if (copy.access.write) {
        std::memcpy(data, copy.bytes.data(), copy.bytes.size());
      } else if (std::memcmp(data, copy.bytes.data(), copy.bytes.size()) != 0) {
        report("pinned memory changed before its upload on " + name_of(copy.access.stream) +
               " ended");
      }
      return true;
    });
  }

  // Makes `waiter`, or the host if that is null, wait for all the work that `clock` covers.
  void catch_up(const Stream* waiter, const Clock& clock) {
    if (!waiter) ++counters.host_waits;
    if (!checking) return;
    merge(waiter ? clock_of(*waiter) : host, clock);
    if (!waiter) finish_copies([&](const Access& copy) { return copy.ended_by(host); });
  }

  // Counts one of the program's waits, and returns whether a test has chosen to drop it.
  bool drops_this_wait() { return counters.waits++ == wait_to_drop; }

  void allocated(Range range, Stream stream) override {
    const std::lock_guard lock(mutex);
    blocks[range.data] = {range.bytes, stream, {}, {}};
    // A caching allocator hands out memory whose previous owner may still be running.
    if (stream.device != kHost) access(stream, range, true);
  }

  void freed(const void* data) override {
    const std::lock_guard lock(mutex);
    const auto found = block_at(data);
    const Block& block = found->second;
    finish_copies(
        [&](const Access& copy) { return overlap(copy.range, {found->first, block.bytes}); });
    for (const Access& use : block.accesses) {
      if (block.owner.device == kHost || block.recorded_streams.count(use.stream)) continue;
      if (use.ended_by(clock_of(block.owner))) continue;
      report("memory of " + name_of(key_of(block.owner)) + " was freed while " +
             name_of(use.stream) + " may still use it");
    }
    blocks.erase(found);
  }

  Allocation find(const void* address) override {
    const std::lock_guard lock(mutex);
    const auto block = block_at(address);
    if (block == blocks.end()) return {};
    return {{block->first, block->second.bytes}, block->second.owner.device};
  }

  void record_stream(const void* address, Stream stream) override {
    const std::lock_guard lock(mutex);
    const auto block = block_at(address);
    if (block != blocks.end()) block->second.recorded_streams.insert(key_of(stream));
  }

  void access(Stream stream, Range range, bool write) override {
    const std::lock_guard lock(mutex);
    if (!checking || !range.bytes) return;
    const auto block = block_at(range.data);
    if (block == blocks.end()) return;
    Clock& clock = clock_of(stream);
    const Access now{key_of(stream), ++clock[key_of(stream)], range, write};
    std::erase_if(block->second.accesses, [&](const Access& old) {
      if (!overlap(old.range, range)) return false;
      if (old.ended_by(clock)) return covers(range, old.range) && (write || !old.write);
      if (old.write || write) {
        report(name_of(now.stream) + (write ? " writes" : " reads") + " memory that " +
               name_of(old.stream) + " may still be " + (old.write ? "writing" : "reading"));
      }
      return false;
    });
    block->second.accesses.push_back(now);
    finish_copies(
        [&](const Access& copy) { return overlap(copy.range, range) && (write || copy.write); });
  }

  void multiplied(Stream stream, int64_t multiply_adds) override {
    const std::lock_guard lock(mutex);
    journal.add(Step::kProduct, stream, multiply_adds);
  }

  void record(const void* event, Stream stream) override {
    const std::lock_guard lock(mutex);
    journal.add(Step::kRecord, stream, number_of(event));
    if (checking) events[event] = clock_of(stream);
  }

  void forget(const void* event) override {
    const std::lock_guard lock(mutex);
    events.erase(event);
  }

  void wait(const Stream* stream, const void* event) override {
    const std::lock_guard lock(mutex);
    if (drops_this_wait()) return;
    if (stream) {
      journal.add(Step::kWait, *stream, number_of(event));
    } else {
      journal.add(Step::kHostWaitsForEvent, {}, number_of(event));
    }
    const auto recorded = events.find(event);
    catch_up(stream, recorded == events.end() ? Clock{} : recorded->second);
  }

  void synchronize(Stream stream) override {
    const std::lock_guard lock(mutex);
    if (!drops_this_wait()) wait_for_stream(nullptr, stream);
  }

  void synchronize_device(int device) override {
    const std::lock_guard lock(mutex);
    if (drops_this_wait()) return;
    journal.add(Step::kHostWaitsForDevice, {device, 0});
    Clock all;
    for (const auto& [key, clock] : clocks) {
      if (key.first == device) merge(all, clock);
    }
    catch_up(nullptr, all);
  }

  void wait_for_stream(const Stream* waiter, Stream other) override {
    const std::lock_guard lock(mutex);
    if (waiter) {
      journal.add(Step::kRecord, other, number_of(this));
      journal.add(Step::kWait, *waiter, number_of(this));
    } else {
      journal.add(Step::kHostWaitsForStream, other);
    }
    catch_up(waiter, checking ? clock_of(other) : Clock{});
  }

  void copied(Stream stream, int from, int to, Range written, size_t bytes) override {
    const std::lock_guard lock(mutex);
    journal.add(Step::kCopy, stream, bytes, from, to);
    PairTraffic& pair = pairs[{from, to}];
    ++pair.copies;
    pair.bytes += bytes;
    ++counters.copies;
    counters.bytes += bytes;
    if (from == kHost || to == kHost) return;
    ++counters.direct_copies;
    if (!peer_faulty(from, to)) return;
    Fault& fault = faults[from][to];
    char* data = const_cast<char*>(written.data);
    for (size_t i = 0; i < written.bytes; ++i) data[i] = fault == Fault::kGarbage ? i * 37 + 11 : 0;
    if (fault == Fault::kFirstTime) fault = Fault::kNone;
  }

  // Records an asynchronous copy with pinned memory, and keeps the bytes that it carries.
  void start_copy(Stream stream, Range pinned, bool write) {
    access(stream, pinned, write);
    const Access copy{key_of(stream), clock_of(stream)[key_of(stream)], pinned, write};
    in_flight.push_back({copy, std::string(pinned.data, pinned.bytes)});
  }

  void downloaded(Stream stream, Range pinned) override {
    const std::lock_guard lock(mutex);
    if (!checking) return;
    start_copy(stream, pinned, true);
    std::memset(const_cast<char*>(pinned.data), 0xFF, pinned.bytes);
  }

  void uploading(Stream stream, Range pinned) override {
    const std::lock_guard lock(mutex);
    if (checking) start_copy(stream, pinned, false);
  }

  void enable_peer(int from, int to) override {
    const std::lock_guard lock(mutex);
    mapped[from][to] = faults[from][to] != Fault::kNoPeerAccess;
  }

  bool peer_enabled(int from, int to) override {
    const std::lock_guard lock(mutex);
    return mapped[from][to];
  }

  bool peer_faulty(int from, int to) override {
    const std::lock_guard lock(mutex);
    return faults[from][to] != Fault::kNone && faults[from][to] != Fault::kNoPeerAccess;
  }
};

// Never destroyed: tensors may outlive statics.
Model& model() {
  static Model* const instance = new Model;
  return *instance;
}

}  // namespace

// Python calls the functions below, mostly from _controls.py and _timeline.py.

PDS_EXPORT Machine* pds_machine() { return &model(); }

PDS_EXPORT void pds_counters(Counters* out) {
  const std::lock_guard lock(model().mutex);
  *out = model().counters;
}

PDS_EXPORT void pds_pair_traffic(int from, int to, PairTraffic* out) {
  const std::lock_guard lock(model().mutex);
  *out = model().pairs[{from, to}];
}

// Starts to check accesses, or returns false if that is on already. `wait_to_drop` counts from now,
// and a negative one drops none.
PDS_EXPORT bool pds_start_checking(int64_t wait_to_drop) {
  Model& m = model();
  const std::lock_guard lock(m.mutex);
  if (m.checking) return false;
  m.checking = true;
  m.violations.clear();
  m.wait_to_drop = wait_to_drop < 0 ? -1 : m.counters.waits + wait_to_drop;
  return true;
}

// Stops checking, and returns the violations that were found, one on each line.
PDS_EXPORT const char* pds_stop_checking() {
  Model& m = model();
  const std::lock_guard lock(m.mutex);
  m.finish_copies([](const Access&) { return true; });
  m.checking = false;
  m.wait_to_drop = -1;
  m.clocks.clear();
  m.events.clear();
  m.host.clear();
  for (auto& [data, block] : m.blocks) block.accesses.clear();
  return m.violations.c_str();
}

// Opens the journal, or returns false if it is open already.
PDS_EXPORT bool pds_open_journal() {
  const std::lock_guard lock(model().mutex);
  if (model().journal.is_open()) return false;
  model().journal.open();
  return true;
}

// Closes the journal, and returns its entries. The entries stay valid until the journal is opened
// again.
PDS_EXPORT const Entry* pds_close_journal(int64_t* count) {
  const std::lock_guard lock(model().mutex);
  const std::vector<Entry>& entries = model().journal.close();
  *count = entries.size();
  return entries.data();
}

// Sets the fault of a pair of devices, and returns the one that it had.
PDS_EXPORT int pds_set_fault(int from, int to, int fault) {
  const std::lock_guard lock(model().mutex);
  model().mapped[from][to] = false;
  return static_cast<int>(std::exchange(model().faults[from][to], static_cast<Fault>(fault)));
}

PDS_EXPORT bool pds_can_access_peer(int from, int to) {
  const std::lock_guard lock(model().mutex);
  return model().faults[from][to] != Fault::kNoPeerAccess;
}

}  // namespace pydevsync::testing
