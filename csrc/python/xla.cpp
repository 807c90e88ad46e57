// xla/client.h, on the functions of _lazuli/xla: pjrt.py for one device, and spmd.py for several.
#include "python/xla.h"

#include <pybind11/stl.h>
#include <unistd.h>

#include <atomic>
#include <optional>

#include "base/dims.h"
#include "base/fork.h"
#include "observe/metrics.h"
#include "python/bindings.h"
#include "runtime/trace_cache.h"

namespace lazuli::python {
namespace {

namespace py = pybind11;

ForkSafeMutex dropped_mutex;

// Objects are dropped on any thread and under any lock, where the GIL cannot be waited for.
class Held {
 public:
  explicit Held(py::object object) : object_(object.release().ptr()) {}
  Held(const Held&) = delete;
  Held& operator=(const Held&) = delete;
  ~Held() {
    if (Py_IsInitialized() == 0) return;
    const std::scoped_lock lock(dropped_mutex);
    dropped().push_back(object_);
    if (dropped().size() > 1) return;
    Py_AddPendingCall([](void* /*unused*/) { return release_dropped(); }, nullptr);
  }

  [[nodiscard]] py::handle get() const { return object_; }

  // The caller holds the GIL.
  static int release_dropped() {
    std::vector<PyObject*> objects;
    {
      const std::scoped_lock lock(dropped_mutex);
      objects.swap(dropped());
    }
    for (PyObject* object : objects) Py_DECREF(object);
    return 0;
  }

 private:
  static std::vector<PyObject*>& dropped() {
    static auto* const instance = new std::vector<PyObject*>;
    return *instance;
  }

  PyObject* object_;
};

PyObject* pjrt = nullptr;
PyObject* spmd = nullptr;
std::atomic<pid_t> queuing_process = 0;  // The one that has run a program, if any.

void refuse_if_forked() {
  static const pid_t first_user = getpid();
  if (getpid() == first_user) return;
  throw std::runtime_error(
      "XLA's threads do not survive a fork: start the process with the 'spawn' method");
}

py::object function(const char* name, PyObject* module = pjrt) {
  refuse_if_forked();
  return py::handle(module).attr(name);
}

bool is_plain(const xla::ArrayType& type) {
  return type.sharding == nullptr && !type.is_everywhere;
}

// (the element type, the sharding, whether it is on all devices)
py::tuple describe(const xla::ArrayType& type) {
  const ir::Sharding flat = ir::Sharding::whole(type.dtype, std::array{type.count});
  return py::make_tuple(name(type.dtype),
                        to_python(type.sharding != nullptr ? *type.sharding : flat),
                        type.is_everywhere);
}

class Array final : public xla::Array {
 public:
  Array(xla::ArrayType type, py::object array) : xla::Array(type), array(std::move(array)) {}

  void download(char* to) const override {
    static auto& bytes = metrics::counter("xla_bytes_downloaded");
    static auto& downloads = metrics::counter("xla_downloads");
    bytes += type.bytes();
    ++downloads;
    const py::gil_scoped_acquire gil;
    const auto memory = py::memoryview::from_memory(to, type.bytes());
    is_plain(type) ? function("download")(array.get(), memory)
                   : function("download", spmd)(array.get(), memory, describe(type));
  }

  const Held array;
};

class Program final : public xla::Program {
 public:
  Program(py::object executable, xla::Span span)
      : executable_(std::move(executable)), span_(span) {}

  // It calls jaxlib itself: with no bytecode in between, Ctrl-C cannot part a donation from its
  // result.
  [[nodiscard]] std::vector<xla::ArrayRef> run(
      std::span<const xla::ArrayRef> arguments,
      std::span<const xla::ArrayType> types) const override {
    static auto& programs = metrics::counter("xla_programs");
    ++programs;
    const py::gil_scoped_acquire gil;
    function("wait_for_room")();
    queuing_process = getpid();
    Held::release_dropped();
    if (!handlers_) {
      py::list handlers;
      for (const xla::ArrayType& type : types) handlers.append(handler_for(type));
      // Another thread may have made them meanwhile.
      if (!handlers_) handlers_.emplace(std::move(handlers));
    }
    const py::list arrays(arguments.size());
    for (int i = 0; i < length(arguments); ++i)
      arrays[i] = static_cast<const Array&>(*arguments[i]).array.get();
    if (span_ != xla::Span::Local) executable_.get().attr("agree")(arrays);
    const py::object queued = executable_.get().attr("execute_sharded")(arrays, true);
    py::handle(pjrt).attr("queued").attr("append")(queued.attr("consume_token")());
    const py::list outputs = queued.attr("consume_with_handlers")(handlers_->get());
    std::vector<xla::ArrayRef> results;
    results.reserve(types.size());
    for (int i = 0; i < length(types); ++i) {
      results.push_back(std::make_shared<Array>(types[i], outputs[i]));
    }
    const auto smallest = std::ranges::min_element(results, {}, &xla::Array::bytes);
    py::handle(pjrt).attr("latest") = static_cast<const Array&>(**smallest).array.get();
    return results;
  }

  [[nodiscard]] ir::Sharding choice(int result, ir::DType dtype, DimsRef shape) const override {
    const py::gil_scoped_acquire gil;
    const std::vector sizes(shape.begin(), shape.end());
    return sharding_from_python(executable_.get().attr("choice")(result, sizes), dtype);
  }

  [[nodiscard]] std::vector<ir::Collective> collectives() const override {
    std::vector<ir::Collective> all;
    if (span_ == xla::Span::Local) return all;
    const py::gil_scoped_acquire gil;
    for (const py::handle each : executable_.get().attr("collectives")()) {
      const auto [kind, bytes, origin] = each.cast<std::tuple<std::string, int64_t, int32_t>>();
      all.push_back({kind, bytes, origin});
    }
    return all;
  }

 private:
  [[nodiscard]] py::object handler_for(const xla::ArrayType& type) const {
    if (span_ == xla::Span::Local && is_plain(type))
      return function("result_handler")(name(type.dtype), type.count);
    return function("result_handler", spmd)(describe(type), span_ == xla::Span::Replicas);
  }

  Held executable_;
  xla::Span span_;
  mutable std::optional<Held> handlers_;  // The GIL guards it.
};

class Client final : public xla::Client {
 public:
  std::string platform() override {
    const py::gil_scoped_acquire gil;
    return function("platform")().cast<std::string>();
  }

  std::string disagreement(const std::string& tried, const std::string& reference,
                           std::span<const xla::ArrayType> arguments) override {
    const py::gil_scoped_acquire gil;
    py::list types;
    for (const xla::ArrayType& type : arguments)
      types.append(py::make_tuple(name(type.dtype), type.count));
    return function("disagreement")(tried, reference, types).cast<std::string>();
  }

  std::unique_ptr<xla::Program> compile(const std::string& stablehlo, xla::Span span,
                                        const std::vector<bool>& chooses) override {
    const py::gil_scoped_acquire gil;
    return std::make_unique<Program>(span == xla::Span::Local ? function("compile")(stablehlo)
                                     : span == xla::Span::Mesh
                                         ? function("compile_for_mesh", spmd)(stablehlo, chooses)
                                         : function("compile_for_replicas", spmd)(stablehlo),
                                     span);
  }

  xla::ArrayRef upload(xla::ArrayType type, const char* data) override {
    const py::gil_scoped_acquire gil;
    const auto bytes = py::memoryview::from_memory(data, type.bytes());
    return wrap_array(type, is_plain(type) ? function("upload")(bytes, name(type.dtype))
                                           : function("upload", spmd)(bytes, describe(type)));
  }

  xla::ArrayRef move(const xla::Array& array) override {
    const py::gil_scoped_acquire gil;
    xla::ArrayType type = array.type;
    type.is_everywhere = !type.is_everywhere;
    py::object moved = function("move", spmd)(unwrap_array(array), describe(type));
    return moved.is_none() ? nullptr : wrap_array(type, std::move(moved));
  }

  bool has_replicas(int size) override {
    const py::gil_scoped_acquire gil;
    return function("has_replicas", spmd)(size).cast<bool>();
  }

  void wait() override {
    if (queuing_process == 0 || queuing_process != getpid()) return;
    const py::gil_scoped_acquire gil;
    function("wait")();
  }
};

}  // namespace

xla::ArrayRef wrap_array(const xla::ArrayType& type, py::object array) {
  return std::make_shared<Array>(type, std::move(array));
}

py::handle unwrap_array(const xla::Array& array) {
  return static_cast<const Array&>(array).array.get();
}

py::tuple to_python(const ir::Sharding& sharding) {
  const py::tuple dims(sharding.dims.size());
  for (int i = 0; const auto& [size, parts, axes] : sharding.dims)
    dims[i++] = py::make_tuple(size, parts, axes);
  return py::make_tuple(sharding.mesh, dims);
}

ir::Sharding sharding_from_python(py::handle sharding, ir::DType dtype) {
  using Dim = std::tuple<int64_t, int64_t, std::string>;
  const auto [mesh, dims] = sharding.cast<std::pair<std::string, std::vector<Dim>>>();
  ir::Sharding made{mesh, dtype};
  for (const auto& [size, parts, axes] : dims) made.dims.push_back({size, parts, axes});
  return made;
}

void bind_xla(py::module_& module) {
  module.def("set_pjrt", [](py::object for_one, py::object for_several) {
    pjrt = for_one.release().ptr();
    spmd = for_several.release().ptr();
    xla::client = new Client;
  });
  module.def("note_new_xla_client", [] {
    ++xla::client_number;
    runtime::clear_trace_cache();
  });
}

}  // namespace lazuli::python
