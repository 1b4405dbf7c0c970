// Declares the sparse counterparts of the functions in tensors.h.
#pragma once

#include <ATen/core/Tensor.h>

namespace pydevsync::testing {

// Returns a sparse CPU tensor over the same indices and values, which the current stream reads.
at::Tensor sparse_host_view(const at::Tensor& tensor);

// Does what copy_to_device does, for a sparse result.
at::Tensor sparse_copy_to_device(c10::Device device, const at::Tensor& result);

// Holds a sparse tensor that a kernel writes. The kernel gets a copy, since it may resize the
// parts.
class SparseOutput {
 public:
  explicit SparseOutput(const at::Tensor& tensor);

  const at::Tensor& on_host() const { return on_host_; }

  // A part that the kernel changed in place is changed in place, and one that it replaced is new.
  void write_back() const;

 private:
  at::Tensor tensor_;
  at::Tensor on_host_;
  at::Tensor indices_before_;
  at::Tensor values_before_;
};

}  // namespace pydevsync::testing
