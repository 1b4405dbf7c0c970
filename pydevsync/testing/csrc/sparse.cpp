// Supports sparse COO tensors on virtual GPUs, such as the gradients of nn.Embedding(sparse=True).
#include "sparse.h"

#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "operators.h"
#include "tensors.h"

namespace pydevsync::testing {
namespace {

at::SparseTensorImpl& parts_of(const at::Tensor& t) {
  return *static_cast<at::SparseTensorImpl*>(t.unsafeGetTensorImpl());
}

// Returns a sparse tensor with the shape of `like`, over these indices and values.
at::Tensor with_parts(const at::Tensor& like, const at::Tensor& indices, const at::Tensor& values) {
  const at::SparseTensorImpl& parts = parts_of(like);
  return at::_sparse_coo_tensor_with_dims_and_tensors(
      parts.sparse_dim(), parts.dense_dim(), like.sizes(), indices, values,
      values.options().layout(at::kSparse), parts.coalesced());
}

// Returns the indices or values of an output after a kernel. That is `part`, updated, if the kernel
// wrote its copy in place, and otherwise a new tensor.
at::Tensor updated_part(const at::Tensor& part, const at::Tensor& before, const at::Tensor& after) {
  if (!after.is_alias_of(before) || after.sizes() != part.sizes()) {
    return copy_to_device(part.device(), after);
  }
  record_access(part, true);
  host_view(part).copy_(after);
  return part;
}

}  // namespace

at::Tensor sparse_host_view(const at::Tensor& t) {
  if (t.is_cpu()) return t;
  const at::SparseTensorImpl& parts = parts_of(t);
  record_access(parts.indices(), false);
  record_access(parts.values(), false);
  return with_parts(t, host_view(parts.indices()), host_view(parts.values()));
}

at::Tensor sparse_copy_to_device(c10::Device device, const at::Tensor& result) {
  const at::SparseTensorImpl& parts = parts_of(result);
  return with_parts(result, copy_to_device(device, parts.indices()),
                    copy_to_device(device, parts.values()));
}

SparseOutput::SparseOutput(const at::Tensor& tensor)
    : tensor_(tensor),
      on_host_(sparse_host_view(tensor).clone()),
      indices_before_(parts_of(on_host_).indices()),
      values_before_(parts_of(on_host_).values()) {}

void SparseOutput::write_back() const {
  at::SparseTensorImpl& parts = parts_of(tensor_);
  const at::SparseTensorImpl& result = parts_of(on_host_);
  const at::Tensor indices = updated_part(parts.indices(), indices_before_, result.indices());
  const at::Tensor values = updated_part(parts.values(), values_before_, result.values());
  parts.raw_resize_(result.sparse_dim(), result.dense_dim(), on_host_.sizes());
  parts.set_indices_and_values_unsafe(indices, values);
  parts.set_coalesced(result.coalesced());
}

#ifdef PDS_CUDA
namespace {

// These only arrange the parts, or copy them with dense operators, so one kernel serves any device.
bool only_arranges_parts(const std::string& name) {
  static const std::set<std::string> kNames{"aten::_coalesced_",
                                            "aten::_dimI",
                                            "aten::_dimV",
                                            "aten::_indices",
                                            "aten::_nnz",
                                            "aten::_sparse_coo_tensor_with_dims",
                                            "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                            "aten::_values",
                                            "aten::clone",
                                            "aten::copy_",
                                            "aten::copy_sparse_to_sparse_",
                                            "aten::dense_dim",
                                            "aten::empty",
                                            "aten::empty_like",
                                            "aten::indices",
                                            "aten::is_coalesced",
                                            "aten::is_pinned",
                                            "aten::resize_as_sparse_",
                                            "aten::sparse_dim",
                                            "aten::sparse_resize_",
                                            "aten::sparse_resize_and_clear_",
                                            "aten::values",
                                            "aten::view_as_complex",
                                            "aten::view_as_real"};
  return kNames.contains(name);
}

// Returns the device that the call names, or else that of its first tensor on a GPU.
std::optional<c10::Device> device_of_call(c10::ArrayRef<c10::IValue> args) {
  for (const c10::IValue& arg : args) {
    if (arg.isDevice() && arg.toDevice().is_cuda()) return arg.toDevice();
  }
  for (const c10::IValue& arg : args) {
    if (arg.isTensor() && arg.toTensor().is_cuda()) return arg.toTensor().device();
  }
  return std::nullopt;
}

// Runs the CPU's sparse kernel on the device's own tensors, for an operator that only arranges
// parts.
void run_on_parts(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  // A new sparse tensor is made on the current device.
  const auto args = torch::jit::last(*stack, op.schema().arguments().size());
  const c10::OptionalDeviceGuard guard(device_of_call(args));
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

void run_sparse_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  run_host_kernel(op, c10::DispatchKey::SparseCPU, stack);
}

}  // namespace

// A fallback would not do: many of these operators also have a dense kernel that takes every key.
TORCH_LIBRARY_IMPL(aten, SparseCUDA, m) {
  for (const std::string& name : aten_operators_with(c10::DispatchKey::SparseCPU)) {
    if (only_arranges_parts(name.substr(0, name.find('.')))) {
      m.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_on_parts>());
    } else {
      m.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<&run_sparse_on_host>());
    }
  }
}
#endif

}  // namespace pydevsync::testing
