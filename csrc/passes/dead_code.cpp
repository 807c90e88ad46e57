// Keeps what outputs, checks and effects need, and numbers it anew.
#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {

void remove_dead_code(ir::Graph& graph) {
  std::vector<bool> needed(graph.size());
  for (const ir::Output& output : graph.outputs) needed[output.value] = true;
  for (ir::Id id = graph.size() - 1; id >= 0; --id) {
    if (!needed[id] && !graph.is_root(graph[id])) continue;
    needed[id] = true;
    for (const ir::Id operand : graph[id].operands) needed[operand] = true;
  }
  ir::Id kept = 0;
  replace_nodes(graph, [&](ir::Id id) {
    if (!needed[id]) return ir::kNone;
    if (kept != id) graph[kept] = std::move(graph[id]);
    return kept++;
  });
  graph.nodes.resize(kept);
}

}  // namespace lazuli::passes
