// Defines pydevsync._cpu. A kernel's first argument is an index into instruction_sets().
// pydevsync/_cpu.pyi gives the signatures.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>

#include "common/bulk_arguments.h"
#include "common/token_arguments.h"
#include "cpu/bulk.h"
#include "cpu/host.h"
#include "cpu/loss.h"
#include "cpu/tensors.h"

namespace py = pybind11;
using namespace pydevsync;
using namespace pydevsync::cpu;

PYBIND11_MODULE(_cpu, m) {
  const py::call_guard<py::gil_scoped_release> no_gil;
  m.attr("build_id") = PDS_BUILD_ID;
  bind_tensors(m);

  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : usable_kernels()) names.push_back(kernels->name);
    return names;
  });
  m.def("use_thread_pool", [](Address parallel_for, Address thread_count) {
    thread_pool = {reinterpret_cast<decltype(ThreadPool::parallel_for)>(parallel_for),
                   reinterpret_cast<decltype(ThreadPool::thread_count)>(thread_count)};
  });
  m.def("advise_huge_pages",
        [](Address data, size_t bytes) { advise_huge_pages(pointer(data), bytes); });

  m.def("first_bad_label",
        [](Address labels, int64_t count, int64_t classes, int64_t ignore_index) {
          return first_bad_label(pointer<int64_t>(labels), count, classes, ignore_index);
        });
  m.def(
      "row_stats",
      [](size_t isa, const LossArgs& loss, Address stats) {
        row_stats(*usable_kernels().at(isa), loss_problem(loss), pointer(stats));
      },
      no_gil);
  m.def("finish_rows", [](const FinishArgs& args) { finish_rows(finish_problem(args)); }, no_gil);
  m.def(
      "row_gradient",
      [](size_t isa, const LossArgs& loss, const GradientArgs& args) {
        row_gradient(*usable_kernels().at(isa), gradient_problem(loss, args));
      },
      no_gil);

  m.def("reads_once", [](size_t isa, const LossArgs& loss) {
    return reads_once(*usable_kernels().at(isa), loss_problem(loss));
  });
  m.def(
      "stats_and_gradient",
      [](size_t isa, const LossArgs& loss, const GradientArgs& args, Address stats) {
        stats_and_gradient(*usable_kernels().at(isa), gradient_problem(loss, args), pointer(stats));
      },
      no_gil);
  m.def(
      "scale",
      [](size_t isa, const ScaleArgs& args) {
        scale(*usable_kernels().at(isa), scale_problem(args));
      },
      no_gil);

  // Returns false, having computed nothing, if it is to check the labels and finds a bad one.
  m.def(
      "contiguous_loss",
      [](size_t isa, const ContiguousArgs& args, Address loss, bool check_labels) {
        const ContiguousLoss steps(args);
        const LossProblem& p = steps.loss();
        if (check_labels &&
            first_bad_label(p.labels, p.rows.count, p.classes, p.ignore_index) >= 0) {
          return false;
        }
        const std::unique_ptr<char[]> stats(new char[steps.stats_bytes()]);
        row_stats(*usable_kernels().at(isa), p, stats.get());
        finish_rows(steps.finish(stats.get(), loss));
        return true;
      },
      no_gil);
  m.def(
      "contiguous_gradient",
      [](size_t isa, const ContiguousArgs& args, Address grad_output, Address out) {
        row_gradient(*usable_kernels().at(isa), ContiguousLoss(args).gradient(grad_output, out));
      },
      no_gil);

  const auto define = [&](const char* name, auto choose_kernel) {
    m.def(
        name,
        [=](size_t isa, const TokenArgs& args) {
          for_each_token(choose_kernel(*usable_kernels().at(isa)), token_problem(args));
        },
        no_gil);
  };
  define("token_stats", [](const Kernels& kernels) { return kernels.token_statistics.stats; });
  define("token_gradient",
         [](const Kernels& kernels) { return kernels.token_statistics.gradient; });
  define("divergence_stats", [](const Kernels& kernels) { return kernels.divergence.stats; });
  define("divergence_gradient", [](const Kernels& kernels) { return kernels.divergence.gradient; });

  m.def(
      "copy_many",
      [](size_t isa, const SideArgs& to, const SideArgs& from, const Sizes& counts) {
        copy_many(*usable_kernels().at(isa), copy_jobs(to, from, counts));
      },
      no_gil);
  m.def(
      "reduce_many",
      [](size_t isa, const ReduceArgs& args) {
        reduce_many(*usable_kernels().at(isa), ReduceTable(args).jobs);
      },
      no_gil);
  m.def(
      "fingerprint_many",
      [](size_t isa, const FingerprintArgs& args) {
        fingerprint_many(*usable_kernels().at(isa), fingerprint_jobs(args));
      },
      no_gil);

  m.def("sample_math", [](size_t isa, int function, int dtype, Address values, int64_t size) {
    const Kernels& kernels = *usable_kernels().at(isa);
    kernels.sample_math(MathFunction{function}, DType{dtype}, pointer(values), size);
  });
}
