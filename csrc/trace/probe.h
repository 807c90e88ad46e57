#pragma once

#include "trace/signature.h"

// Finds the layouts of an operator's results by running eager's own kernel on zeros. That gives
// eager's exact strides and errors, with no second set of rules to keep in step. It happens once
// for each signature, and for the operators that models spend time in, on miniatures of the
// operands.
namespace lazuli::trace {

struct Probe {
  std::vector<Layout> results;
  std::vector<std::pair<int, Layout>> resized;
};

// Throws what eager throws.
Probe probe(const Signature& signature, std::span<const ir::Word> params);

}  // namespace lazuli::trace
