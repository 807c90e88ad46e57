#include "passes/passes.h"

namespace lazuli::passes {

void optimize(ir::Graph& graph) {
  ir::verify(graph);
  for (const auto pass :
       {fold_constants, simplify, merge_common_subexpressions, remove_dead_code}) {
    pass(graph);
  }
}

}  // namespace lazuli::passes
