// Supplies what torch's storage class does for CUDA only in a CUDA build. _cuda/storages.py calls
// these operators.
#ifdef PDS_CUDA
#include <torch/library.h>

#include "memory.h"
#include "tensors.h"

namespace pydevsync::testing {
namespace {

void resize_bytes(const at::Tensor& tensor, int64_t bytes) {
  TORCH_CHECK(bytes >= 0, "A storage cannot have ", bytes, " bytes.");
  resize_storage(tensor.storage(), bytes);
}

// From now on the storage of `tensor` lies in that of `host`, which other processes can map. Its
// former memory is kept, so that the device's statistics still count it.
void move_into(const at::Tensor& tensor, const at::Tensor& host) {
  struct Held {
    c10::Storage host;
    c10::DataPtr former;
  };
  auto* held = new Held{host.storage(), {}};
  const auto deleter = [](void* context) { delete static_cast<Held*>(context); };
  held->former = tensor.storage().set_data_ptr({host.data_ptr(), held, deleter, tensor.device()});
  tensor.storage().set_nbytes(host.storage().nbytes());
}

}  // namespace

TORCH_LIBRARY(pydevsync_virtual, m) {
  m.def("resize_bytes", resize_bytes);
  m.def("move_into", move_into);
}

}  // namespace pydevsync::testing
#endif
