// The extension module, and the parts of it that need no tensors.
#include <pybind11/stl.h>
#include <torch/version.h>

#include <set>

#include "base/error.h"
#include "base/settings.h"
#include "cpu/target.h"
#include "lower/lower.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "observe/profile.h"
#include "python/bindings.h"
#include "runtime/routes.h"
#include "runtime/trace_cache.h"

namespace lazuli::python {
namespace {

namespace py = pybind11;
using Unlocked = py::call_guard<py::gil_scoped_release>;

// Frames in files under these folders are not the user's.
std::vector<std::string> library_folders;

const std::string* source_line() {
  if (Py_IsInitialized() == 0) return nullptr;
  const py::gil_scoped_acquire gil;
  static auto& lines = *new std::set<std::string>;
  auto frame = py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (frame) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw)));
    const char* name = PyUnicode_AsUTF8(reinterpret_cast<PyCodeObject*>(code.ptr())->co_filename);
    if (name == nullptr) PyErr_Clear();
    const std::string_view file = name != nullptr ? name : "?";
    if (std::ranges::none_of(library_folders,
                             [&](const std::string& folder) { return file.starts_with(folder); })) {
      return &*lines.insert(std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(raw)))
                   .first;
    }
    frame = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(raw)));
  }
  return nullptr;
}

void warn(const std::string& message) {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  py::module_::import("logging").attr("getLogger")("lazuli").attr("warning")("lazuli: %s", message);
}

PyObject* fallback_error = nullptr;

void refuse_fallback(const std::string& message) {
  const py::gil_scoped_acquire gil;
  PyErr_SetString(fallback_error, message.c_str());
  throw py::error_already_set();
}

void bind_settings(py::module_& module) {
  using settings::Setting;
  py::class_<Setting>(module, "Setting")
      .def_readonly("name", &Setting::name)
      .def_readonly("help", &Setting::help)
      .def("set", &Setting::set)
      .def("get", [](const Setting& setting) -> py::object {
        if (setting.kind == Setting::Kind::Flag) return py::bool_(static_cast<bool>(setting));
        return setting.kind == Setting::Kind::Count ? py::cast(setting.number())
                                                    : py::cast(setting.text());
      });
  module.def("settings", &settings::all, py::return_value_policy::reference);
}

void bind_observers(py::module_& module) {
  module.def("counters", &metrics::counters);
  module.def("reset_counters", &metrics::reset);
  module.attr("FALLBACK_PREFIX") = runtime::kFallbackPrefix;
  module.attr("LIBRARY_PREFIX") = runtime::kLibraryPrefix;
  module.def("enable_profile", &profile::enable);
  module.def("take_profile", [] {
    py::list rows;
    for (const profile::Row& row : profile::take())
      rows.append(py::make_tuple(row.kernel, row.calls, row.nanoseconds, row.flops, row.bytes));
    return rows;
  });
  module.def("host_vector_bits", [] { return 8 * cpu::Target::host().vector_bytes; });
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  host::source_line = &source_line;
  host::warn = &warn;
  host::refuse_fallback = &refuse_fallback;
  fallback_error = PyErr_NewExceptionWithDoc("lazuli.FallbackError",
                                             "An operator has no generated code, in strict mode.",
                                             PyExc_RuntimeError, nullptr);
  module.attr("FallbackError") = py::handle(fallback_error);
  py::register_exception<InternalError>(module, "InternalError", PyExc_RuntimeError);
  module.attr("TORCH_VERSION") = TORCH_VERSION;
  module.def("set_library_folders",
             [](std::vector<std::string> folders) { library_folders = std::move(folders); });
  module.def("add_strictness", &runtime::add_strictness);
  module.def("clear_trace_cache", &runtime::clear_trace_cache, Unlocked());
  module.def("has_lowering", &lower::has_lowering);
  module.def("set_lowering_enabled", &lower::set_lowering_enabled);
  bind_settings(module);
  bind_observers(module);
  bind_device(module);
  bind_fx(module);
}

}  // namespace lazuli::python
