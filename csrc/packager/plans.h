// The plans of all examples for one processor.
#pragma once

#include <set>

#include "cpu/select/select.h"
#include "packager/packager.h"

namespace lazuli::packager {

struct Planned {
  int example;
  plan::Plan plan;
  std::vector<int32_t> kernels;  // In Plans::kernels.
};

struct Plans {
  Plans(std::span<const Example> examples, const loops::Target& target);

  // Whether the two would come to the same code, but for how LLVM spells it.
  [[nodiscard]] bool has_same_kernels(const Plans& other) const;

  loops::Target target;
  cpu::KernelTable kernels;
  std::vector<Planned> all;  // One for each example.
};

// Leaves out what would run only if a weight had not been packed.
void assume_packed(plan::Seq& nodes);

std::set<int> inputs_read(plan::Plan& plan);

}  // namespace lazuli::packager
