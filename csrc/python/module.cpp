// The extension module, with its settings and caches.
#include <llvm/Config/llvm-config.h>
#include <pybind11/stl.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/room.h"
#include "base/settings.h"
#include "cpu/compile.h"
#include "cpu/jit/disk_cache.h"
#include "cpu/jit/host.h"
#include "lower/lower.h"
#include "python/bindings.h"
#include "runtime/cuts.h"
#include "runtime/platform.h"
#include "runtime/routes.h"
#include "runtime/trace_cache.h"
#include "trace/versions.h"

namespace lazuli::python {
namespace {

namespace py = pybind11;
using Unlocked = py::call_guard<py::gil_scoped_release>;

void bind_settings(py::module_& module) {
  using settings::Setting;
  py::class_<Setting>(module, "Setting")
      .def_readonly("name", &Setting::name)
      .def_readonly("help", &Setting::help)
      .def_property_readonly("is_path",
                             [](const Setting& s) { return s.kind == Setting::Kind::Path; })
      .def("set", &Setting::set)
      .def("get", [](const Setting& setting) -> py::object {
        if (setting.kind == Setting::Kind::Flag) return py::bool_(static_cast<bool>(setting));
        return setting.kind == Setting::Kind::Count ? py::cast(setting.number())
                                                    : py::cast(setting.text());
      });
  module.def("settings", &settings::all, py::return_value_policy::reference);
}

void bind_machine(py::module_& module) {
  module.def("host_vector_bits", [] { return 8 * cpu::host().vector_bytes; });
  module.def("host_processor", [] {
    const loops::Target& host = cpu::host();
    return py::make_tuple(host.cpu, host.features, host.l2_bytes);
  });
  module.def("disk_cache_usage", [] {
    const cpu::disk_cache::Usage usage = cpu::disk_cache::usage();
    return py::make_tuple(usage.readable, usage.writable, usage.entries, usage.bytes);
  });
  module.def("read_disk_cache", [](const std::string& key) -> std::optional<py::bytes> {
    return cpu::disk_cache::read(key);
  });
  module.def("write_disk_cache", &cpu::disk_cache::write);
  module.def("assume_cache_bytes", [](int64_t bytes) { cpu::assumed_cache_bytes = bytes; });
  module.def("assume_platform", &runtime::assume_platform);
  module.def("draws_by_counter", &runtime::draws_by_counter);
  module.def("force_cuts", [](int interval) { runtime::forced_cut_interval = interval; });
  module.def("assume_system_root", [](const std::string& path) { memory::system_root() = path; });
  module.def("clear_disk_cache", [] { cpu::disk_cache::trim(0); });
  module.def("clear_trace_cache", &runtime::clear_trace_cache, Unlocked());
  module.attr("HAS_WRITE_HOOKS") = trace::versions::kHasWriteHooks<>;
  module.attr("LLVM_VERSION") = LLVM_VERSION_STRING;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::register_exception<InternalError>(module, "InternalError", PyExc_RuntimeError);
  module.def("add_strictness", &runtime::add_strictness);
  module.def("has_lowering", &lower::has_lowering);
  module.def("set_lowering_enabled", &lower::set_lowering_enabled);
  module.def("host_bytes_in_use", [] { return memory::usage().in_use; });
  module.def("inject_allocation_failures", &memory::inject_failures);
  bind_host(module);
  bind_settings(module);
  bind_machine(module);
  bind_observers(module);
  bind_xla(module);
  bind_device(module);
  bind_sharding(module);
  bind_capture(module);
  bind_fx(module);
  bind_packages(module);
}

}  // namespace lazuli::python
