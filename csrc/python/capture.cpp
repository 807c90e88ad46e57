// The bindings of lazuli.capture. They hold the GIL, except while a step runs.
#include "device/capture.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/python_variable.h>

#include "cpython/bindings.h"
#include "python/bindings.h"
#include "trace/draws.h"

namespace lazuli::python {
namespace {

// Those that exist, by the position of their leaf.
std::map<int, at::Tensor> gradients_of(const pybind11::list& leaves) {
  std::map<int, at::Tensor> found;
  for (int i = 0; const pybind11::handle leaf : leaves) {
    TORCH_CHECK_TYPE(THPVariable_Check(leaf.ptr()), "a leaf must be a tensor");
    const at::Tensor& gradient = THPVariable_Unpack(leaf.ptr()).grad();
    if (gradient.defined()) found.emplace(i, gradient);
    ++i;
  }
  return found;
}

// Those that were put on the node which adds to a leaf's gradient, and not on the leaf.
bool has_accumulator_hooks(const pybind11::list& leaves) {
  return std::any_of(leaves.begin(), leaves.end(), [](pybind11::handle leaf) {
    TORCH_CHECK_TYPE(THPVariable_Check(leaf.ptr()), "a leaf must be a tensor");
    const auto node =
        torch::autograd::impl::try_get_grad_accumulator(THPVariable_Unpack(leaf.ptr()));
    return node && !(node->pre_hooks().empty() && node->post_hooks().empty());
  });
}

}  // namespace

void bind_capture(pybind11::module_& module) {
  namespace py = pybind11;
  using device::Capture;
  using device::Recording;
  using Tensors = std::vector<at::Tensor>;
  cpython::bind_frames(module);
  cpython::bind_guards(module);
  module.def("gradients_of", &gradients_of);
  py::class_<Capture, std::shared_ptr<Capture>>(module, "Capture")
      .def("accepts", [](const Capture& self, const Tensors& given) { return self.accepts(given); })
      .def("is_stale", &Capture::is_stale)
      .def("replay", torch::wrap_pybind_function([](const Capture& self, const Tensors& given) {
             return self.replay(given);
           }))
      .def("kept", &Capture::kept)
      .def("writes", &Capture::writes)
      .def("reads_too_much", &Capture::reads_too_much)
      .def("stamp", torch::wrap_pybind_function([](const Capture& self) { return self.stamp(); }));
  py::class_<Recording>(module, "Recording")
      .def_readonly("capture", &Recording::capture)
      .def_readonly("obstacle", &Recording::obstacle)
      .def_property_readonly("ran_backward",
                             [](const Recording& self) { return self.witness.ran_backward; })
      .def("note",
           [](Recording& self, const at::Tensor& tensor) { self.witness.note(tensor, true); })
      .def("note_contents",
           [](Recording& self, const at::Tensor& tensor) { self.witness.note_contents(tensor); })
      .def("add_argument", &Recording::add_argument)
      .def("give_up", torch::wrap_pybind_function(
                          [](Recording& self, const std::string& why) { self.give_up(why); }))
      .def("is_undisturbed", [](const Recording& self) { return self.witness.all_hold(); })
      .def("repeats", [](const Recording& self, const Capture& capture,
                         const Tensors& given) { return self.repeats(capture, given); })
      .def("stop", torch::wrap_pybind_function([](Recording& self) { self.stop(); }))
      .def("follows", &Recording::follows)
      .def("add_result", &Recording::add_result)
      .def("finish", torch::wrap_pybind_function(
                         [](Recording& self, const Tensors& given) { return self.finish(given); }));
  py::enum_<Recording::Mode>(module, "RecordingMode")
      .value("RAISES", Recording::Raises)
      .value("GIVES_UP", Recording::GivesUp)
      .value("AUDITS", Recording::Audits);
  module.def("start_recording", torch::wrap_pybind_function([](Recording::Mode mode) {
               return std::make_unique<Recording>(mode);
             }));
  module.def("has_accumulator_hooks", &has_accumulator_hooks);
  module.def("is_capturing", [] { return Recording::active() != nullptr; });
  module.def("one_sample_each",
             [](const at::Tensor& weights) { return trace::one_sample_each(weights, {}); });
  module.def("leave_replays_pending", &device::step::leave_replays_pending);
  module.def("leave_short_steps_to_aten", &device::step::leave_short_steps_to_aten);
}

}  // namespace lazuli::python
