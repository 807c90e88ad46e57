// The interpreter's side of observe/host.h.
#include "observe/host.h"

#include <pybind11/stl.h>

#include "fx/watch.h"
#include "python/bindings.h"

namespace lazuli::python {
namespace {

namespace py = pybind11;
using namespace std::string_view_literals;

// Frames in files under the first are passed over. Those under the second are not the user's.
std::vector<std::string> hidden_folders;
std::vector<std::string> library_folders;

PyObject* fallback_error = nullptr;

std::string_view text_of(PyObject* string) {
  const char* text = PyUnicode_AsUTF8(string);
  if (text == nullptr) PyErr_Clear();
  return text != nullptr ? text : "?";
}

py::object own(auto* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

py::object current_frame() {
  return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
}

Source::Phase phase_of(std::string_view function) {
  if (function.ends_with("zero_grad")) return Source::ZeroGrad;
  if (function == "_engine_run_backward") return Source::Backward;
  return function.starts_with("Optimizer.profile_hook_step") ? Source::Optimizer : Source::Forward;
}

const Source* source(bool with_phase) {
  if (Py_IsInitialized() == 0) return nullptr;
  const py::gil_scoped_acquire gil;
  Source found;
  bool reached_user = false;
  py::object frame = current_frame();
  while (frame && (!reached_user || (with_phase && found.phase == Source::Forward))) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const py::object held = own(PyFrame_GetCode(raw));
    const auto* code = reinterpret_cast<PyCodeObject*>(held.ptr());
    const std::string_view file = text_of(code->co_filename);
    const auto holds_file = [&](const std::string& folder) { return file.starts_with(folder); };
    if (!reached_user && std::ranges::none_of(hidden_folders, holds_file)) {
      reached_user = std::ranges::none_of(library_folders, holds_file);
      if (found.line.empty() || reached_user) {
        (found.line.empty() ? found.line : found.caller) =
            std::string(file) + ":" + std::to_string(PyFrame_GetLineNumber(raw));
      }
    }
    if (with_phase && found.phase == Source::Forward) {
      found.phase = phase_of(text_of(code->co_qualname));
    }
    frame = own(PyFrame_GetBack(raw));
  }
  return found.line.empty() ? nullptr : found.interned();
}

// ATen's operators run without the GIL. What holds it is `data_ptr()`, one of its kin, or an
// extension.
bool hands_out_address() {
  // These compare addresses, or use them at once, as in tracing, saving and copying a model.
  constexpr std::array kForgetful{"torch"sv,        "_lazuli"sv,         "safetensors"sv,
                                  "transformers"sv, "huggingface_hub"sv, "accelerate"sv,
                                  "peft"sv};
  constexpr std::array kPassingOn{"data_ptr"sv, "_data_ptr"sv, "__torch_function__"sv,
                                  "handle_torch_function"sv};
  if (Py_IsInitialized() == 0 || PyGILState_Check() == 0) return false;
  for (py::object frame = current_frame(); frame;) {
    auto* raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
    const py::object code = own(PyFrame_GetCode(raw));
    const std::string_view function = text_of(reinterpret_cast<PyCodeObject*>(code.ptr())->co_name);
    if (std::ranges::count(kPassingOn, function) == 0) {
      PyObject* name = PyDict_GetItemString(own(PyFrame_GetGlobals(raw)).ptr(), "__name__");
      const std::string_view module = name != nullptr ? text_of(name) : "";
      return std::ranges::count(kForgetful, module.substr(0, module.find('.'))) == 0;
    }
    frame = own(PyFrame_GetBack(raw));
  }
  return true;
}

void warn(const std::string& message) {
  if (Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  py::module_::import("logging").attr("getLogger")("lazuli").attr("warning")("lazuli: %s", message);
}

void at_thread_end(void (*farewell)(void*), void* argument) {
  if (Py_IsInitialized() == 0 || PyGILState_GetThisThreadState() == nullptr) return;
  const py::gil_scoped_acquire gil;
  py::handle{PyThreadState_GetDict()}["lazuli"] = py::capsule(argument, farewell);
}

void refuse_fallback(const std::string& message) {
  const py::gil_scoped_acquire gil;
  PyErr_SetString(fallback_error, message.c_str());
  throw py::error_already_set();
}

void without_gil(host::Work work) {
  std::optional<py::gil_scoped_release> unlocked;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) unlocked.emplace();
  work();
}

}  // namespace

void bind_host(py::module_& module) {
  host::source = &source;
  host::warn = &warn;
  host::at_thread_end = &at_thread_end;
  host::refuse_fallback = &refuse_fallback;
  host::without_gil = &without_gil;
  fx::hands_out_address = &hands_out_address;
  py::module_::import("os").attr("register_at_fork")(
      py::arg("before") = py::cpp_function(&host::before_fork),
      py::arg("after_in_parent") = py::cpp_function([] { host::after_fork(false); }),
      py::arg("after_in_child") = py::cpp_function([] { host::after_fork(true); }));
  fallback_error = PyErr_NewExceptionWithDoc("lazuli.FallbackError",
                                             "An operator has no generated code, in strict mode.",
                                             PyExc_RuntimeError, nullptr);
  module.attr("FallbackError") = py::handle(fallback_error);
  module.def("set_folders", [](std::vector<std::string> hidden, std::vector<std::string> library) {
    hidden_folders = std::move(hidden);
    library_folders = std::move(library);
  });
}

}  // namespace lazuli::python
