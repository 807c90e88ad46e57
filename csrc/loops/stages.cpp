// The order of the stages.
#include "loops/stages.h"

namespace lazuli::loops {

Program make_program(const ir::Graph& graph, const Target& target, const Algorithms& algorithms) {
  Program program = build(graph, target, algorithms);
  fuse(program, target);
  schedule(program);
  cut_into_bands(program, target);
  plan_memory(program);
  return program;
}

}  // namespace lazuli::loops
