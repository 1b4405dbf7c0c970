// Models the multi-GPU machine behind the virtual devices: who owns which memory, which
// devices reach each other, and a vector clock for each stream.
//
// Work runs at once, so a missing wait cannot corrupt anything. Instead, while checking is on,
// each access is compared with the earlier ones that CUDA would not have ordered before it.
// This header names no torch type, so that the CUDA emulator can drive the same model.
#pragma once

#include <cstddef>
#include <cstdint>

// Python calls these functions through ctypes. All else is hidden, so that both kinds of virtual
// device can be in one process.
#define PDS_EXPORT extern "C" __attribute__((visibility("default")))

namespace pydevsync::testing {

constexpr int kMaxDevices = 32;
constexpr int kHost = -1;  // the owner of pinned memory

struct Stream {
  int device;
  int64_t id;  // 0 is a different stream on each device
};

struct Range {
  const char* data;
  size_t bytes;
};

struct Allocation {
  Range range;  // null if the address is in none
  int device;
};

// Receives a report of everything that the virtual devices and the emulator do.
class Machine {
 public:
  virtual void allocated(Range range, Stream stream) = 0;
  virtual void freed(const void* data) = 0;
  virtual Allocation find(const void* address) = 0;
  // As with Tensor.record_stream, the allocator will wait for `stream` before it reuses the memory.
  virtual void record_stream(const void* address, Stream stream) = 0;

  // Work on `stream` reads or writes `range`.
  virtual void access(Stream stream, Range range, bool write) = 0;
  virtual void multiplied(Stream stream, int64_t multiply_adds) = 0;
  virtual void record(const void* event, Stream stream) = 0;
  virtual void forget(const void* event) = 0;
  // These waits are the program's own, so a test may drop one. A null stream is the host.
  virtual void wait(const Stream* stream, const void* event) = 0;
  virtual void synchronize(Stream stream) = 0;
  virtual void synchronize_device(int device) = 0;
  // Makes `waiter` wait for `other`. This wait is inside one of torch's operators, so no test drops
  // it.
  virtual void wait_for_stream(const Stream* waiter, Stream other) = 0;

  // Bytes have gone from one device to another. A faulty pair then spoils `written`.
  virtual void copied(Stream stream, int from, int to, Range written, size_t bytes) = 0;
  // These two report asynchronous copies with pinned memory. Until the host has waited for it, a
  // download reads as poison, and the source of an upload must not change.
  virtual void downloaded(Stream stream, Range pinned) = 0;
  virtual void uploading(Stream stream, Range pinned) = 0;

  // torch's copy from one device to another maps the second one's memory for the first.
  virtual void enable_peer(int from, int to) = 0;
  virtual bool peer_enabled(int from, int to) = 0;
  virtual bool peer_faulty(int from, int to) = 0;

 protected:
  ~Machine() = default;
};

}  // namespace pydevsync::testing

PDS_EXPORT pydevsync::testing::Machine* pds_machine();
