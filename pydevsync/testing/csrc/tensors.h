// Declares the helpers with which operators reach the memory of virtual tensors.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "devices.h"

namespace pydevsync::testing {

// Returns a CPU tensor over the same memory.
at::Tensor host_view(const at::Tensor& tensor);

// Copies the result of a CPU kernel to the device that is said to have computed it.
at::Tensor copy_to_device(c10::Device device, const at::Tensor& result);

// Tells the model that the tensor's current stream reads or writes it.
void record_access(const at::Tensor& tensor, bool write);

// Returns `value` with each tensor in it, also in lists and lists of lists, replaced by
// function(tensor).
template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return value.toTensor().defined() ? function(value.toTensor()) : value;
  if (!value.isList() || value.isIntList() || value.isSymIntList()) return value;
  c10::impl::GenericList list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

inline bool is_written(const c10::Argument& parameter) {
  return parameter.alias_info() && parameter.alias_info()->isWrite();
}

}  // namespace pydevsync::testing
