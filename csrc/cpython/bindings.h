// What the observer of captured calls needs of the interpreter. Nothing here uses ATen.
#pragma once

#include <pybind11/pybind11.h>

namespace lazuli::cpython {

// frames.cpp
void bind_frames(pybind11::module_& module);
// guards.cpp
void bind_guards(pybind11::module_& module);

// Stands for a value that is not there, as `_C.MISSING`.
inline PyObject* missing() {
  static PyObject* const value =
      PyObject_CallNoArgs(reinterpret_cast<PyObject*>(&PyBaseObject_Type));
  return value;
}

// The table that attribute lookup uses, whatever the class says that `__dict__` is.
inline PyObject* dict_of(PyObject* /*module*/, PyObject* object) {
  return PyObject_GenericGetDict(object, nullptr);
}

}  // namespace lazuli::cpython
