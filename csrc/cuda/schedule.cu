#include <map>

#include "cuda/barriers.h"
#include "cuda/bulk.h"
#include "cuda/schedule.h"

namespace pydevsync::cuda {
namespace {

// As in ordering.py. A copy here involves the sending stream alone, so none receives.
constexpr int kStreamsPerDevice = 3;
constexpr int kCurrent = 0;

Place place_of_stream(int stream, const ScheduleOperands& operands) {
  const bool is_current = stream % kStreamsPerDevice == kCurrent;
  return (is_current ? operands.current : operands.sending).at(stream / kStreamsPerDevice);
}

char* address_of(const std::pair<int, int64_t>& part, const ScheduleOperands& operands) {
  return operands.buffers.at(part.first) + part.second;
}

void queue_copies(int source, int target, const std::vector<Job>& jobs,
                  const ScheduleOperands& operands) {
  const Place from = operands.sending.at(source);
  const int to = operands.current.at(target).device;
  const DeviceGuard guard(from.device);
  for (const auto& [leaf, size, reads, writes] : jobs) {
    check(cudaMemcpyPeerAsync(address_of(writes.at(0), operands), to,
                              address_of(reads.at(0), operands), from.device, size, from.stream),
          "copying between devices");
  }
}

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
  const Place place = operands.current.at(device);
  const DeviceGuard guard(place.device);
  reduce_many(place.stream, table);
}

void queue_all(const std::vector<Instruction>& instructions, const ScheduleOperands& operands) {
  std::map<int, Mark> marks;
  for (const auto& [waits, step, records] : instructions) {
    for (const auto& [stream, event] : waits) {
      marks.at(event).hold_back(place_of_stream(stream, operands));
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
      marks.try_emplace(event, place_of_stream(stream, operands));
    }
  }
}

}  // namespace

void run_schedule(const std::vector<Instruction>& instructions, const ScheduleOperands& operands) {
  try {
    queue_all(instructions, operands);
  } catch (...) {
    for (const Place& sender : operands.sending) {
      const Mark sent(sender);
      for (const Place& place : operands.current) sent.hold_back(place);
    }
    throw;
  }
}

}  // namespace pydevsync::cuda
