// The bindings that write packages. Those that run them are the runtime's own C interface.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <system_error>

#include "fx/package.h"
#include "observe/host.h"
#include "python/bindings.h"

namespace lazuli::python {

void bind_packages(pybind11::module_& module) {
  namespace py = pybind11;
  using Example = fx::PackageExample;
  using Names = std::vector<std::string>;
  using Memory = std::tuple<std::string, uintptr_t, size_t>;
  py::class_<Example>(module, "PackageExample")
      .def(py::init<fx::Template, Words, std::vector<Example::Named>, std::vector<Example::Named>,
                    std::vector<std::pair<int, fx::View>>, std::string>());
  module.def("check_package_target", &packager::check_target);
  // Returns the errno of a write that failed, or 0.
  module.def("write_package",
             torch::wrap_pybind_function_no_gil(
                 [](int descriptor, const std::vector<Example>& examples,
                    const std::vector<Memory>& tensors, const Names& targets, int threads) {
                   const host::AtWork at_work;
                   std::vector<packager::Held> held;
                   held.reserve(tensors.size());
                   for (const auto& [name, address, bytes] : tensors)
                     held.push_back({name, {std::bit_cast<const char*>(address), bytes}});
                   try {
                     fx::write_package(descriptor, examples, std::move(held), targets, threads);
                   } catch (const std::system_error& error) {
                     return error.code().value();
                   }
                   return 0;
                 }));
}

}  // namespace lazuli::python
