#pragma once

#include <span>

#include "base/derived.h"
#include "ir/scalar.h"

namespace lazuli::ir {

struct InputBuffer {
  char* data = nullptr;
  Derived* derived = nullptr;  // Null if writes to the memory cannot be seen.
  int64_t offset = 0;          // Of `data`, in the memory that `derived` belongs to.
};

struct Invocation {
  std::span<const InputBuffer> inputs;
  std::span<char* const> outputs;  // For an output that replaces an input, that input's memory.
  std::span<const Word> params;
  int threads = 1;
};

// A graph that a back end has made ready to run. Any number of threads may run it at once.
class Executable {
 public:
  virtual ~Executable() = default;
  // Returns false if a check or an extern call failed; no input has been overwritten then.
  [[nodiscard]] virtual bool run(const Invocation& invocation) const = 0;
  // Whether it would keep data derived from this input between runs.
  [[nodiscard]] virtual bool derives_from(int /*input*/) const { return false; }
  // Roughly the memory that keeping it costs.
  [[nodiscard]] virtual size_t bytes() const = 0;
};

}  // namespace lazuli::ir
