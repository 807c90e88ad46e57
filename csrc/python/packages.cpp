// The bindings that write packages. Those that run them are the runtime's own C interface.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include <system_error>

#include "fx/package.h"
#include "observe/host.h"
#include "python/bindings.h"

namespace lazuli::python {
namespace {

// Without the GIL. A write that fails is an OSError.
auto writing_a_package(const auto& work) {
  try {
    const pybind11::gil_scoped_release released;
    const host::AtWork at_work;
    return work();
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
    throw pybind11::error_already_set();
  }
}

}  // namespace

void bind_packages(pybind11::module_& module) {
  namespace py = pybind11;
  using Graph = fx::PackageGraph;
  using Grid = package::Grid;
  using Labels = std::vector<packager::Label>;
  using Views = std::vector<fx::View>;
  using Memory = std::tuple<std::string, uintptr_t, size_t>;
  py::class_<Graph>(module, "PackageGraph")
      .def(py::init<fx::Template, Words, Words, Words, Views, Views,
                    std::vector<std::pair<int, fx::View>>, std::vector<Graph>>());
  py::class_<packager::Label>(module, "PackageLabel").def(py::init<std::string, bool>());
  py::class_<Grid::Size>(module, "PackageSize").def(py::init<std::string, int64_t, int64_t>());
  py::class_<Grid::Axis>(module, "PackageAxis").def(py::init<int32_t, int64_t, int64_t>());
  py::class_<package::Language>(module, "PackageLanguage")
      .def(py::init<int32_t, int32_t, std::vector<int32_t>, bool>());
  py::class_<fx::PackageFamily>(module, "PackageFamily")
      .def(py::init([](std::vector<Grid::Size> sizes, std::vector<std::vector<Grid::Axis>> axes,
                       Labels inputs, Labels outputs, std::string structure,
                       std::vector<Graph> graphs, std::vector<int> graph_of_row) {
        return fx::PackageFamily{{{std::move(sizes), std::move(axes)},
                                  std::move(inputs),
                                  std::move(outputs),
                                  std::move(structure)},
                                 std::move(graphs),
                                 std::move(graph_of_row)};
      }));
  module.def("check_package_target", &packager::check_target);
  py::class_<packager::Writer>(module, "PackageWriter")
      .def_property_readonly("plans", &packager::Writer::plans)
      .def("advance", torch::wrap_pybind_function([](packager::Writer& writer) {
             return writing_a_package([&] { return writer.advance(); });
           }));
  module.def(
      "package_writer",
      torch::wrap_pybind_function([](int descriptor, const std::vector<fx::PackageFamily>& families,
                                     const std::vector<std::pair<int, int64_t>>& signatures,
                                     const std::vector<Memory>& tensors,
                                     const std::optional<package::Language>& language,
                                     const std::vector<std::string>& targets, int threads) {
        packager::Model model{.signatures = signatures, .language = language};
        for (const auto& [name, address, bytes] : tensors)
          model.held.push_back({name, {std::bit_cast<const char*>(address), bytes}});
        return writing_a_package([&] {
          return fx::package_writer(descriptor, std::move(model), families, targets, threads);
        });
      }));
}

}  // namespace lazuli::python
