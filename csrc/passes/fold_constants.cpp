// Computes what depends on constants alone.
#include "passes/passes.h"

namespace lazuli::passes {

using ir::Op;

void fold_constants(ir::Graph& graph) {
  // The scalar constant that fills a node, if one does.
  std::vector<ir::Id> filler(graph.size(), ir::kNone);
  for (ir::Id id = 0; id < graph.size(); ++id) {
    ir::Node& node = graph[id];
    if (is_elementwise(node.op) && node.rank() == 0) {
      Small<ir::Word> words;
      for (const ir::Id operand : node.operands) {
        if (filler[operand] != ir::kNone) words.push_back(graph[filler[operand]].attrs[0]);
      }
      // A word cannot hold every NaN of a narrower float, so bits are never folded.
      if (words.size() == node.operands.size() && node.op != Op::Reinterpret) {
        node.attrs = {evaluate(node.op, node.dtype, graph[node.operands.back()].dtype, words)};
        node.op = Op::Constant;
        node.operands.clear();
      }
    }
    if (node.op == Op::Constant) {
      filler[id] = id;
    } else if (is_view(node.op) && filler[node.operands[0]] != ir::kNone) {
      filler[id] = filler[node.operands[0]];
      node.op = Op::Broadcast;
      node.operands = {filler[id]};
      node.attrs.clear();
    }
  }
}

}  // namespace lazuli::passes
