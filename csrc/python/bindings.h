#pragma once

#include <pybind11/pybind11.h>

namespace lazuli::python {

// host.cpp
void bind_host(pybind11::module_& module);
// observers.cpp
void bind_observers(pybind11::module_& module);
// capture.cpp
void bind_capture(pybind11::module_& module);
// xla.cpp
void bind_xla(pybind11::module_& module);
// sharding.cpp
void bind_sharding(pybind11::module_& module);
// packages.cpp
void bind_packages(pybind11::module_& module);
// tensors.cpp
void bind_device(pybind11::module_& module);
void bind_fx(pybind11::module_& module);

}  // namespace lazuli::python
