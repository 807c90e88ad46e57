// Hands metrics, events and traces to the reports, which are written in Python.
#include <pybind11/stl.h>

#include "base/text.h"
#include "observe/host.h"
#include "python/bindings.h"
#include "python/xla.h"
#include "runtime/ledger.h"
#include "runtime/listing.h"
#include "runtime/peak.h"
#include "runtime/routes.h"

namespace lazuli::python {
namespace {

namespace py = pybind11;
using runtime::Ending;
using runtime::Event;
using runtime::Snapshot;
using trace::Argument;
using Unlocked = py::call_guard<py::gil_scoped_release>;

PyObject* listener = nullptr;

void publish(Event event) {
  if (listener == nullptr || Py_IsInitialized() == 0) return;
  const py::gil_scoped_acquire gil;
  py::handle{listener}(std::move(event));
}

// (line, caller, phase)
py::tuple describe(const Source* source) {
  if (source == nullptr) return py::make_tuple("", "", 0);
  return py::make_tuple(source->line, source->caller, static_cast<int>(source->phase));
}

py::tuple describe(const trace::Layout& layout) {
  return py::make_tuple(name(*trace::ir_type(layout.dtype)), join(layout.sizes),
                        join(layout.strides));
}

std::string option_text(const Argument& argument) {
  Small<double> floats;
  switch (argument.kind) {
    case Argument::Int: return str(argument.ints[0]);
    case Argument::Bool: return argument.ints[0] != 0 ? "True" : "False";
    case Argument::Ints:
    case Argument::Bools: return "[" + join(argument.ints) + "]";
    case Argument::Floats:
      for (const ir::Word word : argument.ints) floats.push_back(ir::to_double(word));
      return "[" + join(floats) + "]";
    case Argument::Text: return argument.text;
    default:
      return argument.is_number() ? str("<", name(*trace::ir_type(argument.layout.dtype)), ">")
                                  : "";
  }
}

// (name, falls back, tensors and results, which of those are written, options, params).
// A param is (its label, whether it is a float).
// The least that a call has to read and write. Of an operand that it indexes, that is what it
// picks.
double touched_bytes(const trace::Signature& call) {
  const auto bytes_of = [](const trace::Layout& layout) {
    return static_cast<double>(std::min(layout.numel() * layout.item_bytes(), layout.span_bytes()));
  };
  double picks = 0, places = 1;
  for (const trace::Requirement& requirement : call.requirements) {
    if (requirement.tensor == 0 || requirement.high == INT64_MAX) continue;
    const trace::Layout& index = call.tensors[requirement.tensor]->layout;
    // As in gather and scatter.
    const bool picks_elements = index.rank() > 1 && call["dim"].present();
    picks = std::max(picks, static_cast<double>(index.numel()));
    places *= static_cast<double>(picks_elements ? call.tensors[0]->layout.numel()
                                                 : requirement.high + 1);
  }
  double bytes = 0;
  for (const Argument* tensor : call.tensors) {
    const double share = tensor->tensor == 0 && picks > 0 ? std::min(picks / places, 1.0) : 1;
    bytes += share * bytes_of(tensor->layout) * (tensor->written ? 2 : 1);
  }
  for (const trace::Layout& result : call.results) bytes += result.defined() ? bytes_of(result) : 0;
  return bytes;
}

py::tuple describe(const trace::Signature& signature) {
  py::list layouts;
  py::list written;
  py::list options;
  py::list params(signature.num_params);
  for (const Argument* tensor : signature.tensors) {
    layouts.append(describe(tensor->layout));
    written.append(tensor->written);
    params[tensor->param] = py::make_tuple(str("the offset of operand ", tensor->tensor), false);
  }
  for (const trace::Layout& result : signature.results) {
    if (result.defined()) layouts.append(describe(result));
  }
  for (int i = 0; i < length(signature.arguments); ++i) {
    const Argument& argument = signature.arguments[i];
    const std::string& name = signature.op->parameters[i].name;
    if (const std::string text = option_text(argument); !text.empty()) {
      options.append(str(name, "=", text));
    }
    if (!argument.is_number()) continue;
    params[argument.param] =
        py::make_tuple(str("the number `", name, "`"), argument.word_type() == ir::DType::F64);
  }
  return py::make_tuple(signature.op->name, signature.route == trace::Route::Fallback,
                        py::tuple(layouts), py::tuple(written), py::tuple(options),
                        py::tuple(params), touched_bytes(signature));
}

// For each operator: (its signature, slots, first param, source).
py::list calls_of(const Snapshot& snapshot) {
  const trace::Trace& trace = snapshot.trace;
  std::unordered_map<const trace::Signature*, py::object> signatures;
  py::list calls;
  for (int i = 0; i < length(trace.nodes); ++i) {
    const trace::Trace::Node& node = trace.nodes[i];
    py::object& signature = signatures[node.signature.get()];
    if (!signature) signature = describe(*node.signature);
    const std::span<const int32_t> slots = trace.slots_of(i);
    calls.append(py::make_tuple(signature, std::vector(slots.begin(), slots.end()),
                                node.first_param, describe(node.source)));
  }
  return calls;
}

uint64_t key_of(const Snapshot& snapshot) {
  uint64_t key = hash_mix(snapshot.trace.digest(), snapshot.settings);
  for (const auto& [param, word] : snapshot.fixed) key = hash_mix(hash_mix(key, param), word);
  return key;
}

void bind_snapshot(py::module_& module) {
  py::class_<Snapshot, std::shared_ptr<Snapshot>>(module, "Snapshot")
      .def("__len__", [](const Snapshot& self) { return self.trace.nodes.size(); })
      .def_readonly("fixed", &Snapshot::fixed)
      .def_readonly("settings", &Snapshot::settings)
      .def("key", &key_of)
      .def("calls", &calls_of)
      .def("params", [](const Snapshot& self) { return self.trace.params; })
      .def("slots",
           [](const Snapshot& self) {
             py::list slots;
             for (const trace::Slot& slot : self.trace.slots) {
               slots.append(py::make_tuple(
                   slot.bytes, slot.input, slot.is_output(), slot.changing, slot.donated,
                   slot.sharding != nullptr ? py::object(to_python(*slot.sharding)) : py::none()));
             }
             return slots;
           })
      .def("graph_listing", &runtime::graph_listing, py::arg("format"), py::arg("title"),
           py::arg("passes"), py::arg("platform") = "", Unlocked())
      .def("cpu_listing", &runtime::cpu_listing, py::arg("form"), py::arg("example") = false,
           Unlocked());
}

py::list kernels_of(const Event& event) {
  py::list kernels;
  for (const auto& [name, origins, flops, bytes] : event.compiled->kernels()) {
    kernels.append(py::make_tuple(name, std::vector(origins.begin(), origins.end()), flops, bytes));
  }
  return kernels;
}

py::list collectives_of(const Event& event) {
  py::list collectives;
  for (const runtime::Compiled::Stage& stage : event.compiled->stages) {
    for (const auto& [kind, bytes, origin] : stage.program->executable->collectives())
      collectives.append(py::make_tuple(kind, bytes, origin));
  }
  return collectives;
}

void bind_event(py::module_& module) {
  py::enum_<Ending::Cause>(module, "Cause")
      .value("SYNC", Ending::Sync)
      .value("HOST_READ", Ending::HostRead)
      .value("HOST_WRITE", Ending::HostWrite)
      .value("OPTIMIZER", Ending::Optimizer)
      .value("BOUND", Ending::Bound)
      .value("CHECK", Ending::Check)
      .value("LIBRARY", Ending::Library)
      .value("FALLBACK", Ending::Fallback)
      .value("COLLECTIVE", Ending::Collective)
      .value("THREAD", Ending::Thread)
      .value("CAPTURE", Ending::Capture)
      .value("COMPILE", Ending::Compile)
      .value("COMPILE_INPUT", Ending::CompileInput);
  py::class_<Event>(module, "Event")
      .def_property_readonly("cause", [](const Event& e) { return e.ending.cause; })
      .def_property_readonly(
          "operator",
          [](const Event& e) { return e.ending.op != nullptr ? e.ending.op->name : ""; })
      .def_property_readonly("source", [](const Event& e) { return describe(e.source); })
      .def_property_readonly("has_defect",
                             [](const Event& e) { return !e.compiled->defect.empty(); })
      .def_property_readonly("was_evicted", [](const Event& e) { return e.compiled->was_evicted; })
      .def_property_readonly("compile_start_ns",
                             [](const Event& e) { return e.compiled->start_ns; })
      .def_property_readonly("compile_ns", [](const Event& e) { return e.compiled->compile_ns; })
      .def_readonly("snapshot", &Event::snapshot)
      .def_readonly("is_watched", &Event::is_watched)
      .def_readonly("first_run", &Event::first_run)
      .def_readonly("start_ns", &Event::start_ns)
      .def_readonly("run_ns", &Event::run_ns)
      .def_readonly("kernel_ns", &Event::kernel_ns)
      .def_readonly("was_replayed", &Event::was_replayed)
      .def_readonly("bytes_taken", &Event::bytes_taken)
      .def("kernels", &kernels_of)
      .def("collectives", &collectives_of);
  runtime::publish = &publish;
  module.def("set_listener", [](py::object function) { listener = function.release().ptr(); });
  module.def("add_watchers", [](int change) { runtime::watchers += change; });
}

void bind_ledger(py::module_& module) {
  namespace ledger = runtime::ledger;
  py::enum_<ledger::Kind>(module, "Lap")
      .value("RECORDING", ledger::Recording)
      .value("PAUSE", ledger::Pause)
      .value("LIBRARY", ledger::Library)
      .value("FALLBACK", ledger::Fallback)
      .value("WATCHING", ledger::Watching);
  module.def("reach_line", [] { ledger::reach_line(); });
  module.def("end_lap", [](ledger::Kind kind, const std::string& name, const std::string& line,
                           const std::string& caller) {
    if (runtime::is_watched()) ledger::end_lap(kind, name, Source{line, caller}.interned());
  });
  module.def("take_ledger", [] {
    py::list entries;
    for (const auto& [kind, name, source, count, nanoseconds] : ledger::take())
      entries.append(py::make_tuple(kind, name, describe(source), count, nanoseconds));
    return entries;
  });
}

}  // namespace

void bind_observers(py::module_& module) {
  module.def("counters", &metrics::counters);
  module.def("timers", [] {
    py::dict timers;
    for (const auto& [name, t] : metrics::timers()) {
      timers[name.c_str()] = py::make_tuple(t.count, t.total, t.p50, t.p90, t.p99, t.max);
    }
    return timers;
  });
  module.def("reset_metrics", &metrics::reset);
  module.attr("FALLBACK_PREFIX") = runtime::kFallbackPrefix;
  module.attr("LIBRARY_PREFIX") = runtime::kLibraryPrefix;
  module.attr("OPERATOR_PREFIX") = trace::kOperatorPrefix;
  bind_snapshot(module);
  bind_event(module);
  bind_ledger(module);
  module.def(
      "measure_peak",
      [](int threads) {
        const host::AtWork at_work;
        const runtime::Peak peak = runtime::measure_peak(threads);
        return std::pair(peak.flops, peak.bytes);
      },
      Unlocked());
}

}  // namespace lazuli::python
