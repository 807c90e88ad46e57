// Checks that the Python state which a captured call read is as it was.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cpython/bindings.h"

// It needs Python.h before it.
#include <structmember.h>

namespace lazuli::cpython {
namespace {

namespace py = pybind11;

#if PY_VERSION_HEX < 0x030C0000
// A number that changes at every write to the dictionary, and stays in place while that lives.
const uint64_t* version_of(PyObject* table) {
  return &reinterpret_cast<PyDictObject*>(table)->ma_version_tag;
}
#else
const uint64_t* version_of(PyObject* table) {
  static auto& versions = *new std::unordered_map<PyObject*, uint64_t>;
  static const int watcher = PyDict_AddWatcher(
      [](PyDict_WatchEvent event, PyObject* changed, PyObject* /*key*/, PyObject* /*value*/) {
        if (event == PyDict_EVENT_DEALLOCATED) {
          versions.erase(changed);
        } else {
          ++versions[changed];
        }
        return 0;
      });
  // Other libraries may have taken all the watchers, and 3.13.0 does not report attributes.
  if (watcher < 0 || Py_Version >> 8 == 0x030D00 || PyDict_Watch(watcher, table) != 0) {
    PyErr_Clear();
    return nullptr;
  }
  return &versions[table];
}
#endif

// Whether no program could tell the two apart, but by `is`.
bool is_same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) ==
           std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  const std::string_view name = Py_TYPE(a)->tp_name;
  if (PyTuple_CheckExact(a) || name == "torch.Size") {
    if (PyTuple_GET_SIZE(a) != PyTuple_GET_SIZE(b)) return false;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(a); ++i) {
      if (!is_same(PyTuple_GET_ITEM(a, i), PyTuple_GET_ITEM(b, i))) return false;
    }
    return true;
  }
  if (PyMethod_Check(a)) {
    return PyMethod_GET_SELF(a) == PyMethod_GET_SELF(b) &&
           PyMethod_GET_FUNCTION(a) == PyMethod_GET_FUNCTION(b);
  }
  const bool is_value = PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a) ||
                        name == "torch.device";
  return is_value && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

// Where the pointer lies that a native descriptor reads, or null.
const void* field_of(PyObject* descriptor, PyObject* owner) {
  if (Py_IS_TYPE(descriptor, &PyMemberDescr_Type)) {
    const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor)->d_member;
    const bool is_object = member.type == T_OBJECT || member.type == T_OBJECT_EX;
    return is_object && PyObject_TypeCheck(owner, PyDescr_TYPE(descriptor))
               ? reinterpret_cast<const char*>(owner) + member.offset
               : nullptr;
  }
  if (!Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) return nullptr;
  const auto is = [&](PyTypeObject& type, const char* name) {
    return PyDescr_TYPE(descriptor) == &type && Py_IS_TYPE(owner, &type) &&
           PyUnicode_CompareWithASCIIString(PyDescr_NAME(descriptor), name) == 0;
  };
  const auto* function = reinterpret_cast<const PyFunctionObject*>(owner);
  if (is(PyFunction_Type, "__code__")) return static_cast<const void*>(&function->func_code);
  if (is(PyFunction_Type, "__defaults__"))
    return static_cast<const void*>(&function->func_defaults);
  if (is(PyCell_Type, "cell_contents"))
    return static_cast<const void*>(&reinterpret_cast<const PyCellObject*>(owner)->ob_ref);
  return nullptr;
}

// Where the pointer lies that a call gives, if it does nothing but read that.
const void* pointer_read_by(py::handle get, const py::tuple& args) {
  if (args.size() != 1) return nullptr;
  PyObject* owner = args[0].ptr();
  if (get.ptr() == reinterpret_cast<PyObject*>(&PyType_Type))
    return static_cast<const void*>(&owner->ob_type);
  if (PyCFunction_Check(get.ptr()) && PyCFunction_GetFunction(get.ptr()) == dict_of)
    return static_cast<const void*>(_PyObject_GetDictPtr(owner));
  const bool is_getter = std::string_view(Py_TYPE(get.ptr())->tp_name) == "method-wrapper" &&
                         get.attr("__name__").cast<std::string>() == "__get__";
  return is_getter ? field_of(get.attr("__self__").ptr(), owner) : nullptr;
}

// Each guard is a call with the value that it must give. All references are borrowed: the owner
// keeps the objects alive where the garbage collector can see it, or calls `expire`.
class Guards {
 public:
  // With `is_sequence`, the call gives a new tuple each time, and only its items are borrowed.
  // `table` is the dictionary that alone decides the call, or None.
  void add(py::handle get, const py::tuple& args, py::handle wanted, bool is_sequence,
           py::handle table) {
    if (is_sequence && !PyTuple_Check(wanted.ptr()))
      throw py::value_error("a sequence must be a tuple");
    const bool is_version = !table.is_none();
    const void* word = is_version ? version_of(table.ptr()) : pointer_read_by(get, args);
    // The address of any other object than the wanted one, which is kept alive, may be used again.
    if (!is_version && word != nullptr && read(word) != std::bit_cast<uint64_t>(wanted.ptr()))
      word = nullptr;
    if (groups_.empty() || groups_.back().word != word)
      groups_.push_back({word, word != nullptr ? read(word) : 0, 0, is_version});
    Guard guard{get.ptr(), objects_.size(), args.size(), 1, is_sequence};
    for (const py::handle arg : args) objects_.push_back(arg.ptr());
    if (is_sequence) {
      guard.wanted = py::len(wanted);
      for (const py::handle item : wanted) objects_.push_back(item.ptr());
    } else {
      objects_.push_back(wanted.ptr());
    }
    guards_.push_back(guard);
    groups_.back().end = guards_.size();
  }

  void expire() { is_expired_ = true; }

  // The position of a guard that does not hold, or -1.
  int64_t first_failure() {
    if (is_expired_) return 0;
    for (size_t g = 0; g < groups_.size(); ++g) {
      Group& group = groups_[g];
      // After a step, each word misses the cache.
      constexpr size_t kAhead = 24;
      __builtin_prefetch(groups_[std::min(g + kAhead, groups_.size() - 1)].word);
      const uint64_t now = group.word != nullptr ? read(group.word) : 0;
      if (group.word != nullptr && now == group.checked) continue;
      for (size_t i = g > 0 ? groups_[g - 1].end : 0; i < group.end; ++i) {
        if (!holds(guards_[i])) return static_cast<int64_t>(i);
      }
      if (group.is_version) group.checked = now;
    }
    return -1;
  }

 private:
  struct Guard {
    PyObject* get;
    size_t first, args, wanted;  // In `objects_`, where the wanted values follow the arguments.
    bool is_sequence;
  };
  // Neighbouring guards that still hold while a word of memory stays the same.
  struct Group {
    const void* word;
    uint64_t checked;
    size_t end;
    bool is_version;
  };

  static uint64_t read(const void* word) {
    uint64_t value = 0;
    std::memcpy(&value, word, sizeof(value));
    return value;
  }

  [[nodiscard]] bool holds(const Guard& guard) const {
    PyObject* const* args = &objects_[guard.first];
    PyObject* const* wanted = args + guard.args;
    const auto now = py::reinterpret_steal<py::object>(
        PyObject_Vectorcall(guard.get, args, guard.args, nullptr));
    if (!now) {
      if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw py::error_already_set();
      PyErr_Clear();
    }
    // The call may have run the collector.
    if (is_expired_) return false;
    if (!guard.is_sequence) return is_same(now ? now.ptr() : missing(), *wanted);
    if (!now || !PyTuple_Check(now.ptr()) || py::len(now) != guard.wanted) return false;
    for (size_t i = 0; i < guard.wanted; ++i) {
      if (!is_same(PyTuple_GET_ITEM(now.ptr(), i), wanted[i])) return false;
    }
    return true;
  }

  std::vector<Group> groups_;
  std::vector<Guard> guards_;
  std::vector<PyObject*> objects_;
  bool is_expired_ = false;
};

}  // namespace

void bind_guards(py::module_& module) {
  module.def("is_same", [](py::handle a, py::handle b) { return is_same(a.ptr(), b.ptr()); });
  py::class_<Guards>(module, "Guards")
      .def(py::init<>())
      .def("add", &Guards::add)
      .def("expire", &Guards::expire)
      .def("first_failure", &Guards::first_failure);
}

}  // namespace lazuli::cpython
