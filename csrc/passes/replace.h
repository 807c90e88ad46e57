#pragma once

#include "ir/graph.h"

namespace lazuli::passes {

// Visits nodes in order. `rule(id)` may edit its node, and returns the node that users should read.
template <class Rule>
void replace_nodes(ir::Graph& graph, Rule rule) {
  std::vector<ir::Id> replacement(graph.size());
  for (ir::Id id = 0; id < graph.size(); ++id) {
    for (ir::Id& operand : graph[id].operands) operand = replacement[operand];
    replacement[id] = rule(id);
  }
  for (ir::Output& output : graph.outputs) output.value = replacement[output.value];
}

}  // namespace lazuli::passes
