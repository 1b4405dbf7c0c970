// Implements the class `Tensors`, which reads and allocates lists of tensors in one call each.
#include "cpu/tensors.h"

#include <pybind11/stl.h>

#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace py = pybind11;

namespace pydevsync::cpu {
namespace {

// Mirrors DLPack's struct of this name, in version 1.
struct DLTensor {
  char* data;
  int32_t device_type;
  int32_t device_index;
  int32_t dims;
  uint8_t type_code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;

  int64_t count() const {
    int64_t product = 1;
    for (int dim = 0; dim < dims; ++dim) product *= shape[dim];
    return product;
  }

  bool is_contiguous() const {
    int64_t expected = 1;
    for (int dim = dims - 1; dim >= 0; --dim) {
      if (shape[dim] != 1 && strides[dim] != expected) return count() == 0;
      expected *= shape[dim];
    }
    return true;
  }
};

// Mirrors the start of DLPack's DLPackExchangeAPI.
struct ExchangeTable {
  uint32_t major_version;
  uint32_t minor_version;
  const ExchangeTable* previous;
  void* functions_that_own_memory[3];
  int (*describe)(PyObject* tensor, DLTensor* out);
};

using Handle = void*;
using Allocate = int32_t (*)(int64_t dims, const int64_t* shape, const int64_t* strides,
                             int32_t dtype, int32_t device_type, int32_t device_index, Handle* out);
using Release = int32_t (*)(Handle);

// Gives all tensors with one key the same Python object, so that lists of them compare quickly.
class SharedAttribute {
 public:
  explicit SharedAttribute(const char* name) : name_(name) {}

  py::object of(py::handle tensor) const { return tensor.attr(name_); }

  py::object of(py::handle tensor, std::pair<int, int> key) {
    py::object& value = known_[key];
    if (!value) value = of(tensor);
    return value;
  }

 private:
  py::str name_;
  std::map<std::pair<int, int>, py::object> known_;
};

// Calls torch's C functions, whose addresses Python supplies, on each tensor of a list.
class Tensors {
 public:
  Tensors(py::capsule table, py::type tensor, py::type parameter, uintptr_t allocate,
          uintptr_t release)
      : table_(table.get_pointer<ExchangeTable>()),
        tensor_(std::move(tensor)),
        parameter_(std::move(parameter)),
        allocate_(reinterpret_cast<Allocate>(allocate)),
        release_(reinterpret_cast<Release>(release)) {
    while (table_ && table_->major_version != 1) table_ = table_->previous;
  }

  // Returns the tensors' devices, dtypes, element counts, sizes in bytes and addresses, a key of
  // all their shapes, and whether all are contiguous. Returns None if one cannot be read this way.
  py::object read(const py::list& tensors) {
    const size_t length = tensors.size();
    py::list devices(length);
    py::list dtypes(length);
    py::list counts(length);
    py::list sizes(length);
    py::list addresses(length);
    std::vector<int64_t> shapes;
    bool are_contiguous = true;
    for (size_t i = 0; i < length; ++i) {
      const py::object tensor = tensors[i];
      DLTensor info;
      if (!describe(tensor, info)) return py::none();
      const int64_t count = info.count();
      if (count != 0 && !info.data) return py::none();
      // DLPack has one name for a byte and for torch's shorter integers.
      py::object dtype = info.bits * info.lanes <= 8
                             ? dtypes_.of(tensor)
                             : dtypes_.of(tensor, {info.type_code, info.bits});
      set(dtypes, i, std::move(dtype));
      set(devices, i, devices_.of(tensor, {info.device_type, info.device_index}));
      set(counts, i, py::int_(count));
      set(sizes, i, py::int_(count * (info.bits * info.lanes / 8)));
      set(addresses, i, py::int_(reinterpret_cast<uintptr_t>(info.data) + info.byte_offset));
      shapes.push_back(info.dims);
      shapes.insert(shapes.end(), info.shape, info.shape + info.dims);
      are_contiguous = are_contiguous && info.is_contiguous();
    }
    const py::bytes key(reinterpret_cast<const char*>(shapes.data()),
                        shapes.size() * sizeof(int64_t));
    return py::make_tuple(devices, dtypes, counts, sizes, addresses, key, are_contiguous);
  }

  // Allocates a tensor with the shape and strides of each template, and returns capsules of their
  // handles. If one fails, it releases the others and returns None.
  py::object allocate_like(const py::list& templates, const std::vector<int32_t>& dtypes,
                           int32_t device_type, int32_t device_index) {
    std::vector<Handle> handles;
    handles.reserve(dtypes.size());
    for (const py::handle tensor : templates) {
      DLTensor info;
      Handle handle;
      if (!describe(tensor, info) ||
          allocate_(info.dims, info.shape, info.strides, dtypes.at(handles.size()), device_type,
                    device_index, &handle)) {
        for (const Handle allocated : handles) release_(allocated);
        return py::none();
      }
      handles.push_back(handle);
    }
    py::list capsules(handles.size());
    for (size_t i = 0; i < handles.size(); ++i) set(capsules, i, py::capsule(handles[i]));
    return std::move(capsules);
  }

 private:
  static void set(py::list& list, size_t index, py::object value) {
    PyList_SET_ITEM(list.ptr(), index, value.release().ptr());
  }

  // Fills in `out`, or returns false for a subclass or a tensor that torch refuses. torch refuses
  // what is not one strided array: sparse, nested, quantized and batched tensors.
  bool describe(py::handle tensor, DLTensor& out) const {
    const py::handle type = py::type::handle_of(tensor);
    if (!table_ || !table_->describe || !(type.is(tensor_) || type.is(parameter_))) return false;
    if (table_->describe(tensor.ptr(), &out) == 0) return true;
    PyErr_Clear();
    return false;
  }

  const ExchangeTable* table_;
  py::type tensor_;
  py::type parameter_;
  Allocate allocate_;
  Release release_;
  SharedAttribute devices_{"device"};
  SharedAttribute dtypes_{"dtype"};
};

}  // namespace

void bind_tensors(py::module_& module) {
  py::class_<Tensors>(module, "Tensors", py::module_local())
      .def(py::init<py::capsule, py::type, py::type, uintptr_t, uintptr_t>())
      .def("read", &Tensors::read)
      .def("allocate_like", &Tensors::allocate_like);
}

}  // namespace pydevsync::cpu
