#include <bit>

#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

uint64_t hash(const ir::Node& node) {
  uint64_t result = hash_mix(HashWords()(node.shape), HashWords()(node.attrs) << 1);
  result = hash_mix(result, static_cast<int>(node.op) << 8 | static_cast<int>(node.dtype));
  return std::accumulate(node.operands.begin(), node.operands.end(), result, hash_mix);
}

bool equal(const ir::Node& a, const ir::Node& b) {
  return a.op == b.op && a.dtype == b.dtype && a.operands == b.operands && a.shape == b.shape &&
         a.attrs == b.attrs;
}

}  // namespace

void merge_common_subexpressions(ir::Graph& graph) {
  std::vector<ir::Id> table(std::bit_ceil(2 * graph.nodes.size() + 1), ir::kNone);
  replace_nodes(graph, [&](ir::Id id) {
    for (uint64_t at = hash(graph[id]);; ++at) {
      ir::Id& seen = table[at & (table.size() - 1)];
      if (seen == ir::kNone) seen = id;
      if (seen == id || equal(graph[seen], graph[id])) return seen;
    }
  });
}

}  // namespace lazuli::passes
