#pragma once

#include <pybind11/pybind11.h>

namespace lazuli::python {

// tensors.cpp
void bind_device(pybind11::module_& module);
void bind_fx(pybind11::module_& module);

}  // namespace lazuli::python
