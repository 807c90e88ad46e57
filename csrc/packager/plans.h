// Plans examples for one processor.
#pragma once

#include <set>

#include "cpu/select/select.h"
#include "packager/packager.h"

namespace lazuli::packager {

// Without what would run only if a weight had not been packed.
struct Planned {
  plan::Plan plan;
  cpu::KernelTable kernels;
  std::set<int> inputs_read;
  std::vector<Planned> bodies;
};

class Planner {
 public:
  // A weight that one of the probes packs is read so by every plan. Unless it `is_atomic`, a run
  // that fails may have written some state.
  Planner(std::span<const Example> probes, const loops::Target& target, bool is_atomic);

  // Threads may call it at once.
  [[nodiscard]] Planned operator()(const Example& example) const;
  // Whether the probes would come to the same code, but for how LLVM spells it.
  [[nodiscard]] bool has_same_kernels(const Planner& other) const;

  loops::Target target;

 private:
  void survey(const Example& probe);

  bool is_atomic_;
  std::set<int> packed_;      // Among the held tensors.
  cpu::KernelTable kernels_;  // Of the probes.
};

// Which of the held tensors an input of the graph is, or -1.
int held_at(const Example& example, int input);

}  // namespace lazuli::packager
