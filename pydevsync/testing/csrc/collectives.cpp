// Lets a gloo back end serve virtual GPUs, under the name "nccl" or its own.
//
// Each c10d operator gets CPU views of the tensors, and still goes to the back end that the group
// has for CUDA. So a CPU tensor is refused by a "nccl" group, as it is by a real one.
#ifdef PDS_CUDA
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "tensors.h"

namespace pydevsync::testing {
namespace {

// Pairs each CPU view with the tensor that it stands for.
using Views = std::vector<std::pair<at::Tensor, at::Tensor>>;

// Returns `value` with each CPU view replaced by the tensor that it stands for.
c10::IValue with_originals(const c10::IValue& value, const Views& views) {
  return map_tensors(value, [&](const at::Tensor& t) {
    for (const auto& [view, original] : views) {
      if (view.is_same(t)) return original;
    }
    return t;
  });
}

// Wraps gloo's work, so that its results are the program's own tensors.
class DeviceWork final : public c10d::Work {
 public:
  DeviceWork(c10::intrusive_ptr<c10d::Work> work, Views views)
      : Work(-1, work->retrieveOpType()), work_(std::move(work)), views_(std::move(views)) {}

  bool isCompleted() override { return work_->isCompleted(); }
  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }
  void abort() override { work_->abort(); }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  // gloo would take a second wait for a send or a receive as a wait for another message.
  bool wait(std::chrono::milliseconds timeout) override {
    if (!ended_) ended_ = work_->wait(timeout);
    return ended_;
  }

  std::vector<at::Tensor> result() override {
    return with_originals(work_->result(), views_).toTensorVector();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const auto future = work_->getFuture();
    const auto restore = [views = views_](c10::ivalue::Future& done) {
      return with_originals(done.value(), views);
    };
    return future->then(restore, future->elementType());
  }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
  Views views_;
  std::atomic<bool> ended_ = false;
};

// NCCL takes the tensors of these operators as flat memory, where gloo would check their shapes.
bool takes_flat_tensors(const std::string& name) {
  return name == "c10d::_allgather_base_" || name == "c10d::allgather_into_tensor_coalesced_" ||
         name == "c10d::_reduce_scatter_base_" || name == "c10d::reduce_scatter_tensor_coalesced_";
}

// Runs a c10d operator on CPU views of its tensors. One without CUDA tensors passes through.
void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  keys =
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has(kDispatchKey)) return op.redispatchBoxed(keys, stack);

  Views views;
  const std::string& name = op.schema().name();
  const size_t first = stack->size() - op.schema().arguments().size();
  for (size_t i = first; i < stack->size(); ++i) {
    (*stack)[i] = map_tensors((*stack)[i], [&](const at::Tensor& t) {
      TORCH_CHECK_VALUE(t.is_cuda() && t.layout() == at::kStrided,
                        "Tensors must be CUDA and dense");
      // The first argument is the output of every operator but `send`.
      record_access(t, i == first && name != "c10d::send");
      at::Tensor view = host_view(t);
      if (takes_flat_tensors(name)) {
        TORCH_CHECK_VALUE(t.is_non_overlapping_and_dense(), "Tensors must be contiguous");
        view = view.as_strided({t.numel()}, {1});
      }
      views.emplace_back(view, t);
      return view;
    });
  }
  op.redispatchBoxed(c10::DispatchKeySet(kDispatchKey), stack);
  for (size_t i = first; i < stack->size(); ++i) {
    c10::IValue& result = (*stack)[i];
    if (!result.isCustomClass()) {
      result = with_originals(result, views);
    } else if (auto work = result.toCustomClass<c10d::Work>()) {
      result = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<DeviceWork>(work, views));
    }
  }
}

// Measures with the host's clock. DDP times its passes for its logger, and asserts that the device
// has a timer.
class HostTimer final : public c10d::Timer {
 public:
  std::optional<int64_t> measureDifference(Event start, Event end) override {
    const auto started = getTimestamp(start);
    const auto ended = getTimestamp(end);
    if (!started || !ended || *ended < *started) return std::nullopt;
    return *ended - *started;
  }
};

[[maybe_unused]] const bool timer_is_registered = [] {
  c10d::TimerRegistry()->Register(kDeviceType,
                                  [](c10::Device) { return std::make_unique<HostTimer>(); });
  return true;
}();

}  // namespace

// c10d has kernels for CUDA in every build, so this one goes in front of them.
TORCH_LIBRARY_IMPL(c10d, BackendSelect, m) {
  for (const char* name :
       {"allgather_", "_allgather_base_", "allgather_coalesced_",
        "allgather_into_tensor_coalesced_", "allreduce_", "allreduce_coalesced_", "alltoall_",
        "alltoall_base_", "barrier", "broadcast_", "gather_", "recv_", "recv_any_source_",
        "reduce_", "reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_",
        "scatter_", "send"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_collective>());
  }
}

}  // namespace pydevsync::testing
#endif
