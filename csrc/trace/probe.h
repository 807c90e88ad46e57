#pragma once

#include "trace/signature.h"

// Finds the layouts of an operator's results by running eager's own kernel on zeros. That gives
// eager's exact strides and errors, with no second set of rules to keep in step. It happens once
// for each signature, and on a miniature of the call wherever the operator allows one.
namespace lazuli::trace {

struct Probe {
  std::vector<Layout> results;
  std::vector<std::pair<int, Layout>> resized;
};

// Throws what eager throws.
Probe probe(const Signature& signature, std::span<const ir::Word> params);

// Whether its probe would do all the work of a large call.
bool is_dear_to_probe(const Signature& signature);

// Eager refuses some numbers, such as 300 for a byte. Numbers of one class fare alike. This adds a
// number's class to those of the numbers before it.
uint64_t with_class_of(double number, uint64_t classes);

// Whether eager would refuse the numbers of a call whose layouts are known to be good.
bool refuses_numbers(const Signature& signature, std::span<const ir::Word> params);

}  // namespace lazuli::trace
