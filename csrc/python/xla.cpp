// xla/client.h, on the functions of _lazuli/xla/pjrt.py.
#include <unistd.h>

#include <atomic>
#include <optional>

#include "base/dims.h"
#include "base/fork.h"
#include "observe/metrics.h"
#include "python/bindings.h"
#include "xla/client.h"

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
std::atomic<pid_t> queuing_process = 0;  // The one that has run a program, if any.

void refuse_if_forked() {
  static const pid_t first_user = getpid();
  if (getpid() == first_user) return;
  throw std::runtime_error(
      "XLA's threads do not survive a fork: start the process with the 'spawn' method");
}

py::object function(const char* name) {
  refuse_if_forked();
  return py::handle(pjrt).attr(name);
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
    function("download")(array.get(), py::memoryview::from_memory(to, type.bytes()));
  }

  const Held array;
};

class Program final : public xla::Program {
 public:
  explicit Program(py::object executable) : executable_(std::move(executable)) {}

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
      for (const xla::ArrayType& type : types)
        handlers.append(function("result_handler")(name(type.dtype), type.count));
      // Another thread may have made them meanwhile.
      if (!handlers_) handlers_.emplace(std::move(handlers));
    }
    const py::list arrays(arguments.size());
    for (int i = 0; i < length(arguments); ++i)
      arrays[i] = static_cast<const Array&>(*arguments[i]).array.get();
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

 private:
  Held executable_;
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

  std::unique_ptr<xla::Program> compile(const std::string& stablehlo) override {
    const py::gil_scoped_acquire gil;
    return std::make_unique<Program>(function("compile")(stablehlo));
  }

  xla::ArrayRef upload(xla::ArrayType type, const char* data) override {
    const py::gil_scoped_acquire gil;
    const auto bytes = py::memoryview::from_memory(data, type.bytes());
    return std::make_shared<Array>(type, function("upload")(bytes, name(type.dtype)));
  }

  void wait() override {
    if (queuing_process == 0 || queuing_process != getpid()) return;
    const py::gil_scoped_acquire gil;
    function("wait")();
  }
};

}  // namespace

void bind_xla(py::module_& module) {
  module.def("set_pjrt", [](py::object functions) {
    pjrt = functions.release().ptr();
    xla::client = new Client;
  });
}

}  // namespace lazuli::python
