// Arrays and shardings, between C++ and Python. The caller holds the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include "xla/client.h"

namespace lazuli::python {

xla::ArrayRef wrap_array(const xla::ArrayType& type, pybind11::object array);
pybind11::handle unwrap_array(const xla::Array& array);

// There a sharding is (mesh, ((size, parts, axes), ...)).
pybind11::tuple to_python(const ir::Sharding& sharding);
ir::Sharding sharding_from_python(pybind11::handle sharding, ir::DType dtype);

}  // namespace lazuli::python
