// Every other operator: torch's CPU kernel on the same memory, after CUDA's checks on devices.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "generators.h"
#include "rules.h"
#include "tensors.h"

namespace pydevsync::testing {
namespace {

bool takes_generator(const c10::Argument& formal) {
  const auto optional = formal.type()->cast<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

// The CPU's kernel stands in only where a real GPU is known to have one too.
void refuse_without_kernel(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  const bool known = name.starts_with("aten::") || (kIsCuda && name.starts_with("torchvision::"));
  TORCH_CHECK_NOT_IMPLEMENTED(known, "Could not run '", name, "' with arguments from the '",
                              kIsCuda ? "CUDA" : "virt", "' backend: it has no kernel for it, ",
                              "and virtual devices cannot run a compiled CUDA extension.");
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU),
                              "Virtual devices cannot run '", name,
                              "': they use torch's CPU kernels, and it has none.");
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  refuse_after_fork();
  refuse_without_kernel(op);
  const c10::FunctionSchema& schema = op.schema();
  const std::vector<c10::IValue> args = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = common_device(op, args);

  torch::jit::Stack on_host;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // each with its view
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i].isDevice()) {
      on_host.emplace_back(c10::Device(at::kCPU));
    } else if (takes_generator(schema.arguments()[i])) {
      on_host.emplace_back(host_generator(args[i].toOptional<at::Generator>(), device));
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
  if (const int64_t size = multiply_adds(op, args, on_host)) {
    pds_machine()->multiplied(current_stream(device), size);
  }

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

[[maybe_unused]] void convolution(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  run_on_host(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

[[maybe_unused]] void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "Virtual GPUs cannot run '", op.schema().name(),
                              "' on a sparse, quantized or strided nested tensor. Keep that ",
                              "tensor on the CPU, or make it dense.");
}

}  // namespace

PDS_LIBRARY_IMPL(_, PDS_KEY, m) {
  m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

PDS_LIBRARY_IMPL(aten, PDS_KEY, m) {
  if (kIsCuda) {
    m.impl("convolution", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  } else {
    m.impl("convolution_overrideable", torch::CppFunction::makeFromBoxedFunction<&convolution>());
  }
  // CUDA has a kernel for each of these. Without one, torch would decompose or refuse them, or pass
  // an output that the CPU kernel wants to enlarge.
  for (const char* name : {"convolution_backward", "native_layer_norm", "native_group_norm",
                           "mse_loss", "smooth_l1_loss", "addbmm"}) {
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

#ifdef PDS_CUDA
#define PDS_REFUSE(key)                                                      \
  TORCH_LIBRARY_IMPL(_, key, m) {                                            \
    m.fallback(torch::CppFunction::makeFromBoxedFunction<&refuse_layout>()); \
  }
PDS_REFUSE(SparseCUDA)
PDS_REFUSE(SparseCsrCUDA)
PDS_REFUSE(QuantizedCUDA)
PDS_REFUSE(NestedTensorCUDA)
#endif

}  // namespace pydevsync::testing
