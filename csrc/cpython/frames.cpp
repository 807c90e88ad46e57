// The operands of the instruction that a traced frame is about to run. CPython has no public way to
// them, so this file alone reads its frame struct, which is fixed within each minor release.
#include "cpython/bindings.h"

#define LAZULI_KNOWS_FRAMES (PY_VERSION_HEX < 0x030E0000)
#if LAZULI_KNOWS_FRAMES
#define Py_BUILD_CORE
#include <internal/pycore_frame.h>
#undef Py_BUILD_CORE
#endif

namespace lazuli::cpython {
namespace {

PyObject* refuse_frame(PyObject* kind, const char* message) {
  PyErr_SetString(kind, message);
  return nullptr;
}

#if LAZULI_KNOWS_FRAMES
// frame_slots(frame, begin, end): its variables come first, and then its stack.
PyObject* frame_slots(PyObject* /*module*/, PyObject* const* args, Py_ssize_t count) {
  if (count != 3 || !PyFrame_Check(args[0]))
    return refuse_frame(PyExc_TypeError, "frame_slots takes a frame and a range");
  auto* frame = reinterpret_cast<PyFrameObject*>(args[0]);
  PyCodeObject* code = PyFrame_GetCode(frame);
  // From 3.12 on, the top of a running frame's stack is not stored.
  const int top = frame->f_frame->stacktop;
  const int size = top >= 0 ? top : code->co_nlocalsplus + code->co_stacksize;
  Py_DECREF(code);
  const Py_ssize_t begin = PyLong_AsSsize_t(args[1]);
  const Py_ssize_t end = PyLong_AsSsize_t(args[2]);
  if (begin < 0 || end < begin || end > size)
    return refuse_frame(PyExc_IndexError, "the range is beyond the frame's stack");
  PyObject* slots = PyTuple_New(end - begin);
  for (Py_ssize_t i = begin; slots != nullptr && i < end; ++i) {
    PyObject* value = frame->f_frame->localsplus[i];
    PyTuple_SET_ITEM(slots, i - begin, Py_NewRef(value != nullptr ? value : missing()));
  }
  return slots;
}

PyObject* frame_function(PyObject* /*module*/, PyObject* frame) {
  if (!PyFrame_Check(frame)) return refuse_frame(PyExc_TypeError, "frame_function takes a frame");
#if PY_VERSION_HEX < 0x030C0000
  return Py_NewRef(reinterpret_cast<PyFrameObject*>(frame)->f_frame->f_func);
#else
  return Py_NewRef(reinterpret_cast<PyFrameObject*>(frame)->f_frame->f_funcobj);
#endif
}
#else
PyObject* frame_function(PyObject* /*module*/, PyObject* /*frame*/) {
  return refuse_frame(PyExc_NotImplementedError, "Lazuli reads the frames of Python 3.11 to 3.13");
}

PyObject* frame_slots(PyObject* module, PyObject* const* /*args*/, Py_ssize_t /*count*/) {
  return frame_function(module, nullptr);
}
#endif

}  // namespace

// These are called for most instructions, so they do without pybind11's dispatch.
void bind_frames(pybind11::module_& module) {
  static PyMethodDef functions[] = {
      {"frame_slots", _PyCFunction_CAST(frame_slots), METH_FASTCALL, nullptr},
      {"frame_function", frame_function, METH_O, nullptr},
      {"dict_of", dict_of, METH_O, nullptr},
      {}};
  if (PyModule_AddFunctions(module.ptr(), functions) != 0) throw pybind11::error_already_set();
  module.attr("MISSING") = pybind11::handle(missing());
}

}  // namespace lazuli::cpython
