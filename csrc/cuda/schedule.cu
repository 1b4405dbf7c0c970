// Turns a schedule's instructions into copies, reductions and events on CUDA streams.
#include <map>

#include "cuda/barriers.h"
#include "cuda/bulk.h"
#include "cuda/schedule.h"

namespace pydevsync::cuda {
namespace {

// Streams are numbered as in pydevsync/_transport/schedules/ordering.py. A copy here involves the
// sending stream alone, so the receiving one is not used.
constexpr int kStreamsPerDevice = 3;
constexpr int kCurrent = 0;

// Returns the stream that has this number in the schedule.
DeviceStream stream_at(int index, const ScheduleOperands& operands) {
  const bool is_current = index % kStreamsPerDevice == kCurrent;
  return (is_current ? operands.current : operands.sending).at(index / kStreamsPerDevice);
}

char* address_of(const std::pair<int, int64_t>& part, const ScheduleOperands& operands) {
  return operands.buffers.at(part.first) + part.second;
}

// Queues one step's copies on the source's sending stream.
void queue_copies(int source, int target, const std::vector<Job>& jobs,
                  const ScheduleOperands& operands) {
  const DeviceStream from = operands.sending.at(source);
  const int to = operands.current.at(target).device;
  const DeviceGuard guard(from.device);
  for (const auto& [leaf, size, reads, writes] : jobs) {
    check(cudaMemcpyPeerAsync(address_of(writes.at(0), operands), to,
                              address_of(reads.at(0), operands), from.device, size, from.handle),
          "copying between devices");
  }
}

// Queues one step's reductions on the device's current stream.
void queue_reduction(int device, const std::vector<Job>& jobs, const ScheduleOperands& operands) {
  std::vector<std::vector<char*>> arrays(jobs.size());
  std::vector<ReduceJob> table;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const auto& [leaf, size, reads, writes] = jobs[i];
    for (const auto& part : reads) arrays[i].push_back(address_of(part, operands));
    for (const auto& part : writes) arrays[i].push_back(address_of(part, operands));
    const DType dtype{operands.dtypes.at(leaf)};
    table.push_back({arrays[i].data(), static_cast<int>(reads.size()),
                     static_cast<int>(writes.size()), size / size_of(dtype), dtype, operands.op});
  }
  const DeviceStream stream = operands.current.at(device);
  const DeviceGuard guard(stream.device);
  reduce_many(stream.handle, table);
}

// Queues each instruction in turn: its waits, its step, and then its records.
void queue_all(const std::vector<Instruction>& instructions, const ScheduleOperands& operands) {
  std::map<int, RecordedEvent> events;
  for (const auto& [waits, step, records] : instructions) {
    for (const auto& [stream, event] : waits) {
      events.at(event).block(stream_at(stream, operands));
    }
    if (step) {
      const auto& [source, target, jobs, reads_after, writes_after] = *step;
      if (source == target) {
        queue_reduction(source, jobs, operands);
      } else {
        queue_copies(source, target, jobs, operands);
      }
    }
    for (const auto& [stream, event] : records) {
      events.try_emplace(event, stream_at(stream, operands));
    }
  }
}

}  // namespace

void run_schedule(const std::vector<Instruction>& instructions, const ScheduleOperands& operands) {
  try {
    queue_all(instructions, operands);
  } catch (...) {
    for (const DeviceStream& sender : operands.sending) {
      const RecordedEvent sent(sender);
      for (const DeviceStream& stream : operands.current) sent.block(stream);
    }
    throw;
  }
}

}  // namespace pydevsync::cuda
