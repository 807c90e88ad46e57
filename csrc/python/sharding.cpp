// The bindings of lazuli.shard and its kin.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "device/device.h"
#include "device/step.h"
#include "lower/sharded_views.h"
#include "observe/host.h"
#include "python/bindings.h"
#include "python/xla.h"
#include "trace/invoke.h"
#include "xla/arrays.h"

namespace lazuli::python {
namespace {

namespace py = pybind11;

ir::DType element_type(const at::Tensor& tensor) {
  const std::optional<ir::DType> dtype = trace::ir_type(tensor.scalar_type());
  TORCH_CHECK_TYPE(dtype, "a tensor of ", tensor.scalar_type(), " cannot be sharded");
  return *dtype;
}

device::BufferRef buffer_of(device::State& state, bool overwritten) {
  const py::gil_scoped_release unlocked;
  return device::step::acquire({{{&state, overwritten, overwritten, true}}},
                               {runtime::Ending::Sync})[0];
}

// (that of its storage, its own), each of which may be None.
py::tuple shardings_of(const at::Tensor& tensor) {
  const ir::Sharding* stored = device::state_of(tensor.storage()).sharding;
  const std::optional<ir::Sharding> own = device::sharding_of(tensor);
  return py::make_tuple(is_on_a_mesh(stored) ? py::object(to_python(*stored)) : py::none(),
                        own ? py::object(to_python(*own)) : py::none());
}

// JAX's array of a sharded storage. The next step that writes it may delete that.
py::object array_of(const at::Tensor& tensor) {
  device::State& state = device::state_of(tensor.storage());
  const device::BufferRef buffer = buffer_of(state, false);
  const std::scoped_lock lock(host::storage_mutex());
  TORCH_CHECK_VALUE(is_on_a_mesh(state.sharding), "the tensor is not sharded");
  const xla::ArrayRef array =
      xla::array_of(buffer->residence, xla::ArrayType::of(*state.sharding, true));
  return py::reinterpret_borrow<py::object>(unwrap_array(*array));
}

// Overwrites a sharded storage with such an array.
void set_array(const at::Tensor& tensor, py::object array) {
  device::State& state = device::state_of(tensor.storage());
  const device::BufferRef buffer = buffer_of(state, true);
  const std::scoped_lock lock(host::storage_mutex());
  TORCH_CHECK_VALUE(is_on_a_mesh(state.sharding), "the tensor is not sharded");
  buffer->residence.remote =
      wrap_array(xla::ArrayType::of(*state.sharding, true), std::move(array));
  buffer->residence.on_host = false;
  if (buffer.use_count() == 2) buffer->residence.leave_host();
}

}  // namespace

void bind_sharding(py::module_& module) {
  using torch::wrap_pybind_function;
  module.def("shard", wrap_pybind_function([](const at::Tensor& tensor, py::handle wanted,
                                              bool with_gradients) {
               const ir::Sharding sharding = sharding_from_python(wanted, element_type(tensor));
               const py::gil_scoped_release unlocked;
               device::shard(tensor, sharding, with_gradients);
             }));
  module.def("shard_like", torch::wrap_pybind_function_no_gil(&device::shard_like));
  module.def("shardings_of", wrap_pybind_function(&shardings_of));
  module.def("array_of", wrap_pybind_function(&array_of));
  module.def("set_array", wrap_pybind_function(&set_array));
}

}  // namespace lazuli::python
