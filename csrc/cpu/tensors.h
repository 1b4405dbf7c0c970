// Reads and allocates whole lists of torch's tensors, through the two C interfaces that torch keeps
// stable: DLPack's exchange table, and the shim of AOTInductor. No header of either is needed.
#pragma once

#include <pybind11/pybind11.h>

namespace pydevsync::cpu {

// Adds the class `Tensors`, which pydevsync/_backends/layouts.py uses.
void bind_tensors(pybind11::module_& module);

}  // namespace pydevsync::cpu
