// The bindings that pass tensors. They share a file because its headers are slow to compile.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include "device/device.h"
#include "device/step.h"
#include "fx/export.h"
#include "fx/function.h"
#include "fx/watch.h"
#include "lower/lower.h"
#include "python/bindings.h"
#include "runtime/execute.h"
#include "runtime/routes.h"
#include "trace/counter_rng.h"
#include "trace/transformer.h"

namespace lazuli::python {
namespace {

namespace py = pybind11;
using Terms = std::vector<int64_t>;
using trace::Argument;

device::State& state_of(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(device::is_ours(tensor),
                    "expected a tensor on the lazuli device, but got one on ", tensor.device());
  return device::state_of(tensor.storage());
}

// Appends a number's word. For an integer from 2**63 up, it also notes the position.
void append(py::handle number, Words& words, Dims& unsigned_positions) {
  if (PyFloat_Check(number.ptr())) {
    words.push_back(ir::to_word(PyFloat_AS_DOUBLE(number.ptr())));
    return;
  }
  int overflow = 0;
  words.push_back(PyLong_AsLongLongAndOverflow(number.ptr(), &overflow));
  if (overflow != 0) {
    unsigned_positions.push_back(length(words) - 1);
    words.back() = static_cast<ir::Word>(PyLong_AsUnsignedLongLong(number.ptr()));
  }
  if (words.back() == -1 && PyErr_Occurred() != nullptr) throw py::error_already_set();
}

// Takes a graph's arguments as one list, as AOTAutograd passes them, and returns its outputs.
class BoxedFunction {
 public:
  BoxedFunction(fx::Template graph, std::vector<fx::Function::Input> inputs,
                std::vector<fx::Function::Output> outputs, Terms tensor_arguments,
                Terms number_arguments, py::object evaluate)
      : function_(std::move(graph), std::move(inputs), std::move(outputs)),
        tensor_arguments_(std::move(tensor_arguments)),
        number_arguments_(std::move(number_arguments)),
        evaluate_(std::move(evaluate)) {}

  py::list call(const py::list& arguments) {
    Small<at::Tensor, 8> tensors;
    for (const int64_t i : tensor_arguments_) {
      const py::object argument = arguments[i];
      TORCH_CHECK_TYPE(THPVariable_Check(argument.ptr()), "argument ", i,
                       " of the compiled graph must be a tensor");
      tensors.push_back(THPVariable_Unpack(argument.ptr()));
    }
    Words key;
    key.reserve(8 * tensors.size() + 8);
    Dims unsigned_numbers;
    for (const int64_t i : number_arguments_) append(arguments[i], key, unsigned_numbers);
    key.push_back(length(unsigned_numbers));
    key.insert(key.end(), unsigned_numbers.begin(), unsigned_numbers.end());
    fx::Function::BindingRef binding = function_.find(key, tensors);
    if (!binding) {
      Words values;
      Dims unsigned_terms;
      for (const py::handle value : evaluate_(arguments)) append(value, values, unsigned_terms);
      const py::gil_scoped_release unlocked;
      binding = function_.bind(key, tensors, std::move(values), unsigned_terms);
    }
    py::list results;
    for (at::Tensor& result : function_.run(*binding, tensors, [](llvm::function_ref<void()> work) {
           const py::gil_scoped_release unlocked;
           work();
         })) {
      results.append(py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(result))));
    }
    return results;
  }

 private:
  fx::Function function_;
  Terms tensor_arguments_, number_arguments_;
  py::object evaluate_;
};

}  // namespace

void bind_device(py::module_& module) {
  module.def("register_device", torch::wrap_pybind_function(&device::register_device));
  module.def("default_generator",
             [] { return at::detail::getPrivateUse1Hooks().getDefaultGenerator(0); });
  module.def("register_xla_name", torch::wrap_pybind_function(&device::register_xla_name));
  module.def("sync", torch::wrap_pybind_function_no_gil([](runtime::Ending::Cause cause) {
               device::step::end({cause});
             }),
             py::arg("cause") = runtime::Ending::Sync);
  module.def("wait_for_back_end", torch::wrap_pybind_function(&runtime::wait_for_back_end));
  module.def("resolve_checks", torch::wrap_pybind_function_no_gil(&device::step::resolve_checks));
  module.def("is_pending", torch::wrap_pybind_function_no_gil([](const at::Tensor& tensor) {
               return device::step::is_pending(state_of(tensor));
             }));
  module.def("share", torch::wrap_pybind_function([](py::handle ours, py::handle host) {
               const c10::Storage storage = THPStorage_Unpack(ours.ptr());
               c10::Storage memory = THPStorage_Unpack(host.ptr());
               TORCH_CHECK_VALUE(memory.device().is_cpu() && memory.nbytes() == storage.nbytes(),
                                 "expected a CPU storage of the same size");
               const py::gil_scoped_release unlocked;
               device::step::share(device::state_of(storage), std::move(memory));
               storage.unsafeGetStorageImpl()->set_resizable(false);
             }));
  module.def("shared_memory", torch::wrap_pybind_function([](py::handle ours) -> py::object {
               c10::Storage host =
                   device::step::shared_memory(device::state_of(THPStorage_Unpack(ours.ptr())));
               if (!host) return py::none();
               return py::reinterpret_steal<py::object>(THPStorage_Wrap(std::move(host)));
             }));
  module.def("pending_trace",
             torch::wrap_pybind_function_no_gil([](const std::vector<at::Tensor>& tensors) {
               std::vector<device::State*> states;
               states.reserve(tensors.size());
               for (const at::Tensor& tensor : tensors) states.push_back(&state_of(tensor));
               return runtime::Snapshot{device::step::pending_trace(states)};
             }));
}

void bind_fx(py::module_& module) {
  using fx::Function;
  using fx::Template;
  py::enum_<Argument::Kind>(module, "Kind")
      .value("NONE", Argument::None)
      .value("NUMBER", Argument::Number)
      .value("WRAPPED", Argument::Wrapped)
      .value("INT", Argument::Int)
      .value("BOOL", Argument::Bool)
      .value("INTS", Argument::Ints)
      .value("BOOLS", Argument::Bools)
      .value("FLOATS", Argument::Floats)
      .value("DEVICE", Argument::Device)
      .value("TENSORS", Argument::Tensors)
      .value("OPTIONAL_TENSORS", Argument::OptionalTensors);
  py::class_<fx::View>(module, "View")
      .def(py::init<>())
      .def(py::init([](int slot, at::ScalarType dtype, const Terms& sizes, const Terms& strides,
                       int64_t offset) {
        return fx::View{slot, dtype, to_dims(sizes), to_dims(strides), offset};
      }));
  py::class_<Template>(module, "Template")
      .def(py::init<>())
      .def("add_slot", &Template::add_slot)
      .def("begin",
           [](Template& self, const std::string& name, const std::string& overload,
              const std::string& line, const std::string& caller) {
             self.begin(trace::Operator::named(name, overload),
                        c10::get_default_dtype_as_scalartype(),
                        line.empty() ? nullptr : Source{line, caller}.interned());
           })
      .def("plain", &Template::plain)
      .def("text", &Template::text)
      .def("list", &Template::list)
      .def("number", &Template::number)
      .def("integers", [](Template& self, Argument::Kind kind,
                          const Terms& terms) { self.integers(kind, terms); })
      .def("tensor", &Template::tensor)
      .def("result", &Template::result);
  py::class_<Function::Input>(module, "Input").def(py::init<fx::View, bool, bool>());
  py::class_<Function::Output>(module, "Output").def(py::init<fx::View, bool>());
  py::class_<BoxedFunction>(module, "Function")
      .def(py::init<Template, std::vector<Function::Input>, std::vector<Function::Output>, Terms,
                    Terms, py::object>())
      .def("call", torch::wrap_pybind_function([](BoxedFunction& self, const py::list& arguments) {
             return self.call(arguments);
           }));

  module.def("export_stablehlo", torch::wrap_pybind_function(&fx::export_stablehlo));
  module.def("describe_operator", [](const std::string& name, const std::string& overload) {
    const trace::Operator& op = trace::Operator::named(name, overload);
    return py::make_tuple(op.traceable, op.library, lower::has_lowering(op.family));
  });
  module.def(
      "count_aten_call", torch::wrap_pybind_function([](const std::string& name,
                                                        const std::string& call, bool library) {
        if (!library) runtime::refuse_if_strict(call);
        runtime::count_route(library ? trace::Route::Library : trace::Route::Fallback, name, call);
      }));
  module.def("hash_positions",
             torch::wrap_pybind_function([](const at::Tensor& like, const at::Tensor& key) {
               return trace::hash_positions(like, key);
             }));
  module.def("dropout_mask", torch::wrap_pybind_function(&trace::dropout_mask));
  module.def("multi_head_attention", torch::wrap_pybind_function(&trace::multi_head_attention));
  module.def("encoder_layer", torch::wrap_pybind_function(&trace::encoder_layer));
  module.def("forget_dead_storages", &fx::forget_dead_storages);
  const py::object whole =
      py::module_::import("torch").attr("UntypedStorage")(1, py::arg("device") = "cpu");
  fx::recognize_slices(THPStorage_Unpack(py::object(whole[py::slice(0, 1, 1)]).ptr()));
}

}  // namespace lazuli::python
