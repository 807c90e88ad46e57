// An ATen operator, as a trace knows it.
#pragma once

#include <string>
#include <vector>

#include "observe/metrics.h"
#include "trace/facts.h"

namespace c10 {
class OperatorHandle;
}

namespace lazuli::trace {

// The names of an operator's counter and timer are this and its own.
constexpr std::string_view kOperatorPrefix = "operator ";

// An ATen operator, with the facts from its schema that tracing needs.
struct Operator {
  struct Parameter {
    std::string name;
    bool written = false;
    bool is_out = false;
    bool is_number = false;  // Its value is a param, as opposed to a size or an option.
    bool operator==(const Parameter&) const = default;
  };

  const c10::OperatorHandle* handle;
  std::string name;    // "aten::add_", for every overload
  std::string family;  // "add", for the functional, in-place and out= forms alike
  std::vector<Parameter> parameters;
  // For each return, the parameter that it is, or -1 if it is new.
  std::vector<int> returned_parameters;
  bool in_place = false;
  bool pointwise = false;
  bool random = false;
  // Whether it is ATen's own, returns only tensors, and their sizes do not depend on data.
  bool traceable = false;
  // Whether it belongs to a family that is left to ATen on purpose.
  bool library = false;
  uint32_t facts = 0;
  metrics::Counter* calls = nullptr;  // On the device.

  [[nodiscard]] bool has(uint32_t any_of_facts) const { return (facts & any_of_facts) != 0; }

  // The reference stays valid for ever.
  static const Operator& of(const c10::OperatorHandle& handle);
  static const Operator& named(const std::string& name, const std::string& overload);
};

}  // namespace lazuli::trace
