// Defines pydevsync._cuda, and the emulator's module. A kernel's first argument is (device, stream
// handle). pydevsync/_cuda.pyi gives the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "common/bulk_arguments.h"
#include "common/token_arguments.h"
#include "cuda/barriers.h"
#include "cuda/bulk.h"
#include "cuda/loss.h"
#include "cuda/schedule.h"
#include "cuda/tokens.h"

namespace py = pybind11;
using namespace pydevsync;
using namespace pydevsync::cuda;

namespace {

using StreamArgs = std::tuple<int, Address>;

DeviceStream stream_of(const StreamArgs& args) {
  return {std::get<0>(args), reinterpret_cast<cudaStream_t>(std::get<1>(args))};
}

std::vector<DeviceStream> streams_of(const std::vector<StreamArgs>& args) {
  std::vector<DeviceStream> streams;
  for (const StreamArgs& stream : args) streams.push_back(stream_of(stream));
  return streams;
}

// Returns the scratch memory that contiguous_loss needs. The statistics come first. The two kernels
// that need more take turns with what follows them.
int64_t scratch_bytes(const ContiguousLoss& steps) {
  const LossProblem& p = steps.loss();
  return steps.stats_bytes() + greater(stats_scratch_bytes(p), finish_scratch_bytes(p.rows.count));
}

}  // namespace

PYBIND11_MODULE(_cuda, m) {
  // A launch blocks when the device's queue is full.
  const py::call_guard<py::gil_scoped_release> no_gil;
  m.attr("build_id") = PDS_BUILD_ID;
  m.def("why_unusable", why_unusable, no_gil);

  m.def("stats_scratch_bytes",
        [](const LossArgs& loss) { return stats_scratch_bytes(loss_problem(loss)); });
  m.def(
      "row_stats",
      [](const StreamArgs& stream, const LossArgs& loss, Address stats, Address scratch) {
        row_stats(stream_of(stream), loss_problem(loss), pointer(stats), pointer(scratch));
      },
      no_gil);
  m.def("finish_scratch_bytes", finish_scratch_bytes);
  m.def(
      "finish_rows",
      [](const StreamArgs& stream, const FinishArgs& args, Address scratch) {
        finish_rows(stream_of(stream), finish_problem(args), pointer(scratch));
      },
      no_gil);
  m.def(
      "row_gradient",
      [](const StreamArgs& stream, const LossArgs& loss, const GradientArgs& args) {
        row_gradient(stream_of(stream), gradient_problem(loss, args));
      },
      no_gil);

  m.def("reads_once", [](const LossArgs& loss) { return reads_once(loss_problem(loss)); });
  m.def(
      "stats_and_gradient",
      [](const StreamArgs& stream, const LossArgs& loss, const GradientArgs& args, Address stats) {
        stats_and_gradient(stream_of(stream), gradient_problem(loss, args), pointer(stats));
      },
      no_gil);
  m.def(
      "scale",
      [](const StreamArgs& stream, const ScaleArgs& args) {
        scale(stream_of(stream), scale_problem(args));
      },
      no_gil);

  m.def("contiguous_scratch_bytes", [](int dtype, int64_t rows, int64_t classes) {
    return scratch_bytes(ContiguousLoss({0, dtype, rows, classes, 0, {}, dtype, 0}));
  });
  m.def(
      "contiguous_loss",
      [](const StreamArgs& stream, const ContiguousArgs& args, Address loss, Address scratch) {
        const ContiguousLoss steps(args);
        void* stats = pointer(scratch);
        void* rest = pointer(scratch + steps.stats_bytes());
        row_stats(stream_of(stream), steps.loss(), stats, rest);
        finish_rows(stream_of(stream), steps.finish(stats, loss), rest);
      },
      no_gil);
  m.def(
      "contiguous_gradient",
      [](const StreamArgs& stream, const ContiguousArgs& args, Address grad_output, Address out) {
        row_gradient(stream_of(stream), ContiguousLoss(args).gradient(grad_output, out));
      },
      no_gil);

  const auto define = [&](const std::string& name, auto scratch_bytes, auto stats, auto gradient) {
    m.def((name + "_scratch_bytes").c_str(),
          [=](const TokenArgs& args) { return scratch_bytes(token_problem(args)); });
    m.def((name + "_stats").c_str(),
          [=](const StreamArgs& stream, const TokenArgs& args, Address scratch) {
            stats(stream_of(stream), token_problem(args), pointer(scratch));
          },
          no_gil);
    m.def((name + "_gradient").c_str(),
          [=](const StreamArgs& stream, const TokenArgs& args) {
            gradient(stream_of(stream), token_problem(args));
          },
          no_gil);
  };
  define("token", token_scratch_bytes, token_stats, token_gradient);
  define("divergence", divergence_scratch_bytes, divergence_stats, divergence_gradient);

  m.def(
      "copy_many",
      [](const StreamArgs& args, const SideArgs& to, const SideArgs& from, const Sizes& counts) {
        const DeviceStream stream = stream_of(args);
        const DeviceGuard guard(stream.device);
        copy_many(stream.handle, copy_jobs(to, from, counts));
      },
      no_gil);
  m.def(
      "copy_between",
      [](const StreamArgs& target, const StreamArgs& source, const SideArgs& to,
         const SideArgs& from, const Sizes& counts) {
        copy_between(stream_of(target), stream_of(source), copy_jobs(to, from, counts));
      },
      no_gil);
  m.def(
      "fingerprint_many",
      [](const StreamArgs& args, const FingerprintArgs& arrays) {
        const DeviceStream stream = stream_of(args);
        const DeviceGuard guard(stream.device);
        fingerprint_many(stream.handle, fingerprint_jobs(arrays));
      },
      no_gil);
  m.def(
      "run_schedule",
      [](const std::vector<Instruction>& instructions, const std::vector<StreamArgs>& current,
         const std::vector<StreamArgs>& sending, const Addresses& addresses,
         const std::vector<int>& dtypes, int op) {
        std::vector<char*> buffers;
        for (const Address address : addresses) buffers.push_back(pointer<char>(address));
        run_schedule(instructions,
                     {streams_of(current), streams_of(sending), buffers, dtypes, Op{op}});
      },
      no_gil);
  m.attr("max_arrays") = kMaxArrays;
  // It runs on the first stream. The others are those of the peers whose memory it touches.
  m.def(
      "reduce_many",
      [](const std::vector<StreamArgs>& involved, const ReduceArgs& args) {
        const std::vector<DeviceStream> streams = streams_of(involved);
        between_barriers(streams, [&] { reduce_many(streams[0].handle, ReduceTable(args).jobs); });
      },
      no_gil);
}
