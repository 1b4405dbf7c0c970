// Queues a schedule of copies and reductions. pydevsync/_transport/schedules makes it, and its
// steps.py and ordering.py describe these tuples.
#pragma once

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "common/bulk.h"
#include "cuda/runtime.h"

namespace pydevsync::cuda {

// a buffer, and an offset in bytes
using Parts = std::vector<std::pair<int, int64_t>>;
// leaf, size in bytes, reads, writes
using Job = std::tuple<int, int64_t, Parts, Parts>;
// source, target, jobs, and the steps before it, which the waits account for already
using Step = std::tuple<int, int, std::vector<Job>, std::vector<int>, std::vector<int>>;
// a stream and an event
using Signals = std::vector<std::pair<int, int>>;
// waits, a step, records
using Instruction = std::tuple<Signals, std::optional<Step>, Signals>;

// Holds what the numbers in a schedule stand for.
struct ScheduleOperands {
  std::vector<DeviceStream> current;  // for each device
  std::vector<DeviceStream> sending;
  std::vector<char*> buffers;
  std::vector<int> dtypes;  // for each leaf, if there are reductions
  Op op;
};

// Queues the instructions in order. If a call fails, every current stream still waits for the
// copies that were queued.
void run_schedule(const std::vector<Instruction>& instructions, const ScheduleOperands& operands);

}  // namespace pydevsync::cuda
