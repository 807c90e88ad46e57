#include "passes/passes.h"

namespace lazuli::passes {
namespace {

using ir::DType;
using ir::Id;
using ir::Op;

class Narrower {
 public:
  explicit Narrower(ir::Graph& graph) : graph_(graph), uses_(graph.size()) {
    for (const ir::Node& node : graph.nodes) {
      for (const Id operand : node.operands) ++uses_[operand];
    }
    for (const ir::Output& output : graph.outputs) ++uses_[output.value];
  }

  void run() {
    for (ir::Node& node : graph_.nodes) {
      if (node.op != Op::Convert || !is_half(node.dtype)) continue;
      if (may_narrow(node.operands[0], node.dtype, true)) narrow(node.operands[0], node.dtype);
    }
  }

 private:
  [[nodiscard]] bool has_operand_of(Id id, DType half) const {
    return graph_[id].dtype == DType::F32 && graph_[graph_[id].operands[0]].dtype == half;
  }

  [[nodiscard]] bool may_narrow(Id id, DType half, bool may_add) const {
    const ir::Node& node = graph_[id];
    if (node.op == Op::Convert) return has_operand_of(id, half);
    if (uses_[id] > 1) return false;
    if (is_view(node.op)) return may_narrow(node.operands[0], half, may_add);
    if (is_product(node.op)) return has_operand_of(id, half);
    return node.op == Op::Add && may_add && may_narrow(node.operands[0], half, false) &&
           may_narrow(node.operands[1], half, false);
  }

  void narrow(Id& id, DType half) {
    ir::Node& node = graph_[id];
    if (node.op == Op::Convert) {
      id = node.operands[0];
      return;
    }
    node.dtype = half;
    if (is_product(node.op)) return;
    for (Id& operand : node.operands) narrow(operand, half);
  }

  ir::Graph& graph_;
  std::vector<int> uses_;
};

}  // namespace

void narrow_products(ir::Graph& graph) {
  Narrower(graph).run();
  remove_dead_code(graph);
}

}  // namespace lazuli::passes
