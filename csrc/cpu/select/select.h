// Chooses the kernels of a program, how its GEMMs read their operands, and their cache blocking.
#pragma once

#include <set>

#include "cpu/select/kernel.h"
#include "loops/stages.h"

namespace lazuli::cpu {

struct Selection {
  // What reports say of a launch.
  struct Note {
    Small<int32_t> origins;
    double flops = 0;
    double bytes = 0;  // Of its operands and results.
    int kernels = 0;   // How many had been requested, with its own.
  };
  plan::Plan plan;
  KernelTable kernels;
  std::vector<Note> notes;
  std::set<int> streamed;  // The inputs that GEMMs read where they lie, to spare a packed copy.
};

// `graph` is the one that `program` was made from. The plan is split for the target's threads.
Selection select(const ir::Graph& graph, const loops::Program& program, const Target& target);

}  // namespace lazuli::cpu
