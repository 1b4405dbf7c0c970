// Implements the operators that make, view and copy virtual tensors. Copies wait as torch's CUDA
// copies do.
#include "tensors.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include "memory.h"

namespace pydevsync::testing {
namespace {

constexpr c10::DispatchKeySet kKeys(kDispatchKey);

// Returns a tensor's memory from its first byte to its last, gaps included.
Range range_of(const at::Tensor& t) {
  if (t.numel() == 0) return {};
  return {static_cast<const char*>(t.const_data_ptr()),
          at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize())};
}

at::Tensor empty(c10::IntArrayRef size, std::optional<c10::ScalarType> dtype,
                 std::optional<c10::Layout>, std::optional<c10::Device> device, std::optional<bool>,
                 std::optional<c10::MemoryFormat> format) {
  const c10::DeviceGuard guard(c10::Device(kDeviceType, index_of(*device)));
  return at::detail::empty_generic(size, device_allocator(), kKeys, c10::dtype_or_default(dtype),
                                   format);
}

at::Tensor empty_strided(c10::IntArrayRef size, c10::IntArrayRef stride,
                         std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
                         std::optional<c10::Device> device, std::optional<bool>) {
  const c10::DeviceGuard guard(c10::Device(kDeviceType, index_of(*device)));
  return at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

// Implements resize_, which enlarges the storage if it must.
const at::Tensor& resize_tensor(const at::Tensor& self, c10::IntArrayRef size,
                                std::optional<c10::MemoryFormat> format) {
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  if (self.sizes() != size) impl->set_sizes_contiguous(size);
  if (format) impl->empty_tensor_restride(*format);
  const size_t needed = at::detail::computeStorageNbytes(self.sizes(), self.strides(),
                                                         self.itemsize(), self.storage_offset());
  if (self.numel() && needed > self.storage().nbytes()) resize_storage(self.storage(), needed);
  return self;
}

// Implements set_ with a storage, an offset, sizes and strides.
at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        c10::IntArrayRef size, c10::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(),
              "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\"");
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  impl->set_storage_offset(offset);
  resize_tensor(self, size, std::nullopt);
  return self;
}

// Copies on the source's stream, between an entry and an exit barrier with the destination's.
void copy_between_devices(const at::Tensor& from, const at::Tensor& to) {
  Machine& machine = *pds_machine();
  const Stream source = current_stream(from.device());
  const Stream target = current_stream(to.device());
  if (source.device != target.device) machine.wait_for_stream(&source, target);
  machine.access(source, range_of(from), false);
  machine.access(source, range_of(to), true);
  host_view(to).copy_(host_view(from));
  if (source.device == target.device) return;
  machine.enable_peer(source.device, target.device);
  const Range written = to.is_non_overlapping_and_dense() ? range_of(to) : Range{};
  machine.copied(source, source.device, target.device, written, to.nbytes());
  machine.wait_for_stream(&target, source);
}

// Copies to or from the CPU. The host waits unless the copy is non-blocking and its memory pinned.
void copy_with_host(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  Machine& machine = *pds_machine();
  const bool upload = from.is_cpu();
  const at::Tensor& host = upload ? from : to;
  const at::Tensor& device = upload ? to : from;
  const Stream stream = current_stream(device.device());
  const bool pinned = machine.find(host.const_data_ptr()).device == kHost;
  const bool asynchronous = non_blocking && pinned && host.is_non_overlapping_and_dense();
  record_access(device, upload);
  if (upload && asynchronous) {
    machine.uploading(stream, range_of(host));
  } else {
    machine.access(stream, range_of(host), !upload);
  }
  host_view(to).copy_(host_view(from));
  if (!upload && asynchronous) machine.downloaded(stream, range_of(host));
  const int source = upload ? kHost : stream.device;
  const int target = upload ? stream.device : kHost;
  machine.copied(stream, source, target, {}, to.nbytes());
  // From pageable memory CUDA may block the host or not; a program can count on neither.
  if (!asynchronous) machine.wait_for_stream(nullptr, stream);
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  refuse_after_fork();
  at::assert_no_partial_overlap(to, from);
  if (to.numel() == 0) return to;
  if (from.is_cpu() || to.is_cpu()) {
    copy_with_host(from, to, non_blocking);
  } else {
    copy_between_devices(from, to);
  }
  return to;
}

// Implements copy_. For a custom back end torch does this much itself. For CUDA it expects a
// compiled-in kernel.
[[maybe_unused]] at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_meta() || from.is_meta() || to._is_zerotensor() || from._is_zerotensor()) {
    return at::native::copy_(to, from, non_blocking);
  }
  if (!to.is_same(from)) copy_from(from, to, non_blocking);
  return to;
}

at::Scalar item(const at::Tensor& self) {
  refuse_after_fork();
  record_access(self, false);
  pds_machine()->wait_for_stream(nullptr, current_stream(self.device()));
  return host_view(self).item();
}

void record_stream(at::Tensor& self, at::Stream stream) {
  pds_machine()->record_stream(self.storage().data(), {stream.device_index(), stream.id()});
}

}  // namespace

at::Tensor host_view(const at::Tensor& t) {
  if (t.is_cpu()) return t;
  const auto options = t.options().device(at::kCPU);
  if (t.numel() == 0) return at::empty(t.sizes(), options);
  TORCH_CHECK(t.storage().data(), "The tensor has a non-zero number of elements, but its data is ",
              "not allocated yet.");
  // The view keeps the memory, since a collective may still use it after the tensor has gone.
  const auto keep = [storage = t.storage()](void*) {};
  at::Tensor view = at::from_blob(t.data_ptr(), t.sizes(), t.strides(), keep, options);
  view._set_conj(t.is_conj());
  view._set_neg(t.is_neg());
  return view;
}

at::Tensor copy_to_device(c10::Device device, const at::Tensor& result) {
  const at::Tensor placed = at::empty_like(result, result.options().device(device));
  host_view(placed).copy_(result);
  return placed;
}

void record_access(const at::Tensor& t, bool write) {
  pds_machine()->access(current_stream(t.device()), range_of(t), write);
}

PDS_LIBRARY_IMPL(aten, PDS_KEY, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("resize_", resize_tensor);
  m.impl("_copy_from", copy_from);
  if (kIsCuda) m.impl("copy_", copy);
  m.impl("_local_scalar_dense", item);
  m.impl("record_stream", record_stream);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", at::native::unfold);
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("set_.source_Storage", at::native::set_);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  // Lets Module.to() keep the identity of its parameters, as it does between CPU and CUDA.
  m.impl("_has_compatible_shallow_copy_type", [](const at::Tensor& a, const at::Tensor& b) {
    return a.layout() == b.layout() && a.is_meta() == b.is_meta();
  });
}

#ifndef PDS_CUDA
// Otherwise resolving a lazy conjugate or negation copies, which resolves it, without end.
TORCH_LIBRARY_IMPL(aten, Conjugate, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Negative, m) {
  m.impl("_copy_from", torch::CppFunction::makeFallthrough());
}
#endif

}  // namespace pydevsync::testing
