#pragma once

#include "trace/trace.h"

namespace lazuli::fx {

// A number of the graph that may depend on its inputs' sizes: a position in the table of values
// that is evaluated for each new set of sizes.
using Term = int64_t;

// A tensor of the graph, in terms.
struct View {
  int slot = -1;
  c10::ScalarType dtype = c10::ScalarType::Undefined;
  Dims sizes, strides;
  Term offset = 0;

  [[nodiscard]] trace::Layout bind(DimsRef values) const {
    return {dtype, pick(values, sizes), pick(values, strides)};
  }
};

// An FX graph as a trace whose sizes are still open. It is built one call at a time.
class Template {
 public:
  int add_slot(bool input, bool changing);

  void begin(const trace::Operator& op, c10::ScalarType default_dtype, const Source* source);
  void plain(trace::Argument::Kind kind) { current().key.plain(kind); }
  void text(std::string_view value) { current().key.text(value); }
  void list(trace::Argument::Kind kind, size_t count) { current().key.list(kind, count); }
  void number(trace::Argument::Kind kind, c10::ScalarType type, Term value);
  void integers(trace::Argument::Kind kind, DimsRef terms);
  void tensor(const View& view);
  // After the arguments, one for each new tensor that the operator returns.
  void result(const View& view);

  // Each slot is made large enough for the views of it, these included. `unsigned_terms` are
  // the integers from 2**63 up.
  [[nodiscard]] trace::Trace bind(DimsRef values, std::span<const View> more_views,
                                  DimsRef unsigned_terms = {}) const;

 private:
  struct Call {
    trace::SignatureKey key;
    Small<int32_t, 8> holes;                    // The words of the key that are terms.
    Small<std::pair<size_t, Term>, 2> numbers;  // Where each is spelled in the key.
    Small<int32_t> slots;
    Dims params;
    const Source* source = nullptr;
  };
  Call& current() { return calls_.back(); }
  void add_holes(size_t count);

  std::vector<Call> calls_;
  std::vector<trace::Slot> slots_;
};

}  // namespace lazuli::fx
