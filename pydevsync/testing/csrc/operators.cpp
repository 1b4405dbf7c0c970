// Runs every operator that tensors.cpp does not implement. It makes CUDA's checks on devices, and
// then calls torch's CPU kernel on the same memory.
#include "operators.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "generators.h"
#include "rules.h"
#include "sparse.h"
#include "tensors.h"

namespace pydevsync::testing {
namespace {

bool takes_generator(const c10::Argument& parameter) {
  const auto optional = parameter.type()->cast<c10::OptionalType>();
  return optional && optional->getElementType()->kind() == c10::TypeKind::GeneratorType;
}

// Throws if the operator cannot run on a virtual device. The CPU's kernel stands in only where a
// real GPU is known to have one too.
void refuse_without_kernel(const c10::OperatorHandle& op, c10::DispatchKey host_key) {
  const std::string& name = op.schema().name();
  const bool known = name.starts_with("aten::") || (kIsCuda && name.starts_with("torchvision::"));
  TORCH_CHECK_NOT_IMPLEMENTED(known, "Could not run '", name, "' with arguments from the '",
                              kIsCuda ? "CUDA" : "virt", "' backend: it has no kernel for it, ",
                              "and virtual devices cannot run a compiled CUDA extension.");
  TORCH_CHECK_NOT_IMPLEMENTED(op.hasComputedKernelForDispatchKey(host_key),
                              "Virtual devices cannot run '", name,
                              "': they use torch's CPU kernels, and it has none.");
}

// Makes a tensor match the view through which a kernel wrote it. The kernel may have resized an
// `out` argument, or given it new memory or strides.
void write_back(const at::Tensor& t, const at::Tensor& view) {
  const bool same_shape = t.sizes() == view.sizes() && t.strides() == view.strides();
  if (same_shape && (!t.numel() || t.const_data_ptr() == view.const_data_ptr())) return;
  const at::Tensor result = view.clone();
  host_view(t.resize_(result.sizes())).copy_(result);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_host_kernel(op, c10::DispatchKey::CPU, stack);
}

[[maybe_unused]] void convolution(const c10::OperatorHandle&, torch::jit::Stack* stack) {
  run_on_host(c10::Dispatcher::singleton().findSchemaOrThrow("aten::convolution", ""), stack);
}

void refuse_layout(const c10::OperatorHandle& op, torch::jit::Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "Virtual GPUs cannot run '", op.schema().name(),
                              "' on a compressed sparse, quantized or strided nested ",
                              "tensor. Keep that tensor on the CPU, or make it dense.");
}

}  // namespace

std::vector<std::string> aten_operators_with(c10::DispatchKey key) {
  std::vector<std::string> names;
  for (const auto& op : c10::Dispatcher::singleton().getRegistrationsForDispatchKey(key)) {
    if (op.name.starts_with("aten::")) names.push_back(c10::toString(op));
  }
  return names;
}

void run_host_kernel(const c10::OperatorHandle& op, c10::DispatchKey host_key,
                     torch::jit::Stack* stack) {
  refuse_after_fork();
  refuse_without_kernel(op, host_key);
  const c10::FunctionSchema& schema = op.schema();
  const std::vector<c10::IValue> args = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = common_device(op, args);

  torch::jit::Stack on_host;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // each with its view
  std::vector<SparseOutput> sparse_outputs;
  for (size_t i = 0; i < args.size(); ++i) {
    if (args[i].isDevice()) {
      on_host.emplace_back(c10::Device(at::kCPU));
    } else if (takes_generator(schema.arguments()[i])) {
      on_host.emplace_back(host_generator(args[i].toOptional<at::Generator>(), device));
    } else {
      on_host.push_back(map_tensors(args[i], [&](const at::Tensor& t) {
        const bool write = is_written(schema.arguments()[i]);
        if (t.is_sparse() && !write) return sparse_host_view(t);
        if (t.is_sparse()) {
          const at::Tensor copy = sparse_outputs.emplace_back(t).on_host();
          written.emplace_back(t, copy);
          return copy;
        }
        if (!t.is_cpu()) record_access(t, write);
        const at::Tensor view = host_view(t);
        if (write) written.emplace_back(t, view);
        return view;
      }));
    }
  }
  if (host_waits(op, args)) pds_machine()->wait_for_stream(nullptr, current_stream(device));
  op.redispatchBoxed(c10::DispatchKeySet(host_key), &on_host);
  if (host_key == c10::DispatchKey::CPU) {
    const int64_t size = multiply_adds(op, args, on_host);
    if (size) pds_machine()->multiplied(current_stream(device), size);
  }

  for (const SparseOutput& output : sparse_outputs) output.write_back();
  for (const auto& [t, view] : written) {
    if (!t.is_sparse()) write_back(t, view);
  }
  for (const c10::IValue& result : on_host) {
    stack->push_back(map_tensors(result, [&](const at::Tensor& t) {
      for (const auto& [original, view] : written) {
        if (view.is_same(t)) return original;
      }
      if (device.is_cpu()) return t;
      if (kIsCuda && t.key_set().has(c10::DispatchKey::SparseCsr)) refuse_layout(op, stack);
      return t.is_sparse() ? sparse_copy_to_device(device, t) : copy_to_device(device, t);
    }));
  }
}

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
PDS_REFUSE(SparseCsrCUDA)
PDS_REFUSE(QuantizedCUDA)
PDS_REFUSE(NestedTensorCUDA)

// Many of these operators also have a dense kernel that takes every key, ahead of a fallback.
TORCH_LIBRARY_IMPL(aten, SparseCsrCUDA, m) {
  for (const std::string& name : aten_operators_with(c10::DispatchKey::SparseCsrCPU)) {
    m.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&refuse_layout>());
  }
}
#endif

}  // namespace pydevsync::testing
