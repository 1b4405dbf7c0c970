// Every other operator: torch's CPU kernel on the same memory, after CUDA's checks on devices.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <set>

#include "tensors.h"

namespace pydevsync::testing {
namespace {

bool is_written(const c10::Argument& formal) {
  return formal.alias_info() && formal.alias_info()->isWrite();
}

// `value` with each tensor in it replaced by change(tensor).
template <typename Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), change));
  return list;
}

// CUDA takes a 0-dim CPU tensor as a number, but never as a label, an index or part of a list.
bool takes_cpu_scalar(const c10::OperatorHandle& op, const c10::Argument& formal) {
  static const std::set<std::string> kNever{"target", "index", "indices", "weight", "tensors"};
  return !is_written(formal) && (op.hasTag(at::Tag::pointwise) || !kNever.count(formal.name()) ||
                                 op.schema().name().starts_with("aten::lerp"));
}

// These read their 0-dim `value` with item(), so it may be on any device.
bool reads_value_on_host(const std::string& name) {
  return name == "aten::fill_" || name == "aten::masked_fill_" || name == "aten::index_fill_";
}

// The one device of the operands. Index tensors of advanced indexing may also be on the CPU.
c10::Device common_device(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args) {
  const std::string& name = op.schema().name();
  std::optional<c10::Device> common;
  for (size_t i = 0; i < args.size(); ++i) {
    const c10::Argument& formal = op.schema().arguments()[i];
    if (args[i].isDevice() && !common) common = c10::Device(kVirt, index_of(args[i].toDevice()));
    map_tensors(args[i], [&](const at::Tensor& t) {
      if (args[i].isOptionalTensorList()) {
        TORCH_CHECK(t.is_cpu() || t.device() == common,
                    "indices should be either on cpu or on the ",
                    "same device as the indexed tensor (", common.value_or(at::kCPU), ")");
        return t;
      }
      if (t.dim() == 0 && t.is_cpu() && takes_cpu_scalar(op, formal)) return t;
      if (t.dim() == 0 && formal.name() == "value" && reads_value_on_host(name)) {
        if (t.device() != common) t.item();
        return t;
      }
      if (!common) common = t.device();
      TORCH_CHECK(common == t.device(),
                  "Expected all tensors to be on the same device, but found at ",
                  "least two devices, ", *common, " and ", t.device(), "! (in ", name, ")");
      return t;
    });
  }
  return common.value_or(c10::Device(kVirt, index_of(kVirt)));
}

// On CUDA the host waits for an operator whose result, or its shape, depends on the data.
bool host_waits(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> args) {
  const std::string& name = op.schema().name();
  if (name == "aten::index" || name == "aten::_index_put_impl_") {
    bool mask = false;
    map_tensors(args[1], [&](const at::Tensor& t) {
      mask |= !t.is_cpu() && t.scalar_type() == at::kBool;
      return t;
    });
    // Assigning one value becomes masked_fill_.
    return mask && (name == "aten::index" || args[2].toTensor().numel() > 1);
  }
  if (name == "aten::repeat_interleave") return args[1].isNone();
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_after_fork();
  const c10::FunctionSchema& schema = op.schema();
  TORCH_CHECK_NOT_IMPLEMENTED(schema.name().starts_with("aten::"), "Could not run '", schema.name(),
                              "' with arguments from the 'virt' backend: it has no kernel for it.");
  const std::vector<c10::IValue> args = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = common_device(op, args);

  torch::jit::Stack on_host;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // each with its view
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i].isDevice()) {
      on_host.emplace_back(c10::Device(at::kCPU));
    } else if (args[i].isGenerator()) {
      on_host.emplace_back(host_generator(args[i].toGenerator()));
    } else {
      on_host.push_back(map_tensors(args[i], [&](const at::Tensor& t) {
        const bool write = is_written(schema.arguments()[i]);
        if (!t.is_cpu()) touch(t, write);
        return write ? written.emplace_back(t, host_view(t)).second : host_view(t);
      }));
    }
  }
  if (host_waits(op, args)) pds_machine()->join(nullptr, current_stream(device));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &on_host);

  // The kernel may have resized an `out` argument, or given it new memory or strides.
  for (const auto& [t, view] : written) {
    const bool same_shape = t.sizes() == view.sizes() && t.strides() == view.strides();
    if (same_shape && (!t.numel() || t.const_data_ptr() == view.const_data_ptr())) continue;
    const at::Tensor result = view.clone();
    host_view(t.resize_(result.sizes())).copy_(result);
  }
  for (const c10::IValue& result : on_host) {
    stack->push_back(map_tensors(result, [&](const at::Tensor& t) {
      for (const auto& [original, view] : written) {
        if (view.is_same(t)) return original;
      }
      if (device.is_cpu()) return t;
      const at::Tensor moved = at::empty_like(t, t.options().device(device));
      host_view(moved).copy_(t);
      return moved;
    }));
  }
}

void convolution(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  run_on_host(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("convolution_overrideable", torch::CppFunction::makeFromBoxedFunction<&convolution>());
  // CUDA has a kernel for each of these. Without one, torch would decompose or refuse them, or pass
  // an output that the CPU kernel wants to enlarge.
  for (const char* name : {"convolution_backward", "native_layer_norm", "native_group_norm",
                           "mse_loss", "smooth_l1_loss", "addbmm"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, m) {
#define LOWER(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, lower_precision_fp)
#define FULL(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32)
#define FULL_UNLESS_TOLD(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, fp32_set_opt_dtype)
#define PROMOTE(...) KERNEL_PRIVATEUSEONE(__VA_ARGS__, promote)
  AT_FORALL_PROMOTE(PROMOTE)
  AT_FORALL_LOWER_PRECISION_FP(LOWER)
  AT_FORALL_FP32(FULL)
  AT_FORALL_FP32_SET_OPT_DTYPE(FULL_UNLESS_TOLD)
}

}  // namespace pydevsync::testing
