#pragma once

#include <map>

#include "base/memory.h"
#include "ir/attention.h"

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

// Makes a new graph, for a pass that adds nodes.
class Rebuilder {
 public:
  explicit Rebuilder(ir::Graph& graph)
      : old_(graph),
        new_{{}, graph.outputs, graph.externs, graph.num_inputs},
        moved_(graph.size()) {}

  // What an old node has become.
  ir::Value operator[](ir::Id id) {
    return id == ir::kNone ? ir::Value() : ir::Value(new_, moved_[id]);
  }
  ir::Graph& graph() { return new_; }

  // `rule(id)` builds what replaces a node, or returns no value to keep it.
  template <class Rule>
  void run(Rule rule) {
    memory::reserve(new_.nodes, old_.nodes.size());
    for (ir::Id id = 0; id < old_.size(); ++id) {
      const ir::Id first = new_.size();
      const ir::Value made = rule(id);
      for (ir::Id added = first; added < new_.size(); ++added) new_[added].origin = old_[id].origin;
      moved_[id] = made ? made.id() : new_.size();
      if (made) continue;
      for (ir::Id& operand : new_.nodes.emplace_back(old_[id]).operands) operand = moved_[operand];
    }
    for (ir::Output& output : new_.outputs) output.value = moved_[output.value];
    old_ = std::move(new_);
  }

 private:
  ir::Graph& old_;
  ir::Graph new_;
  std::vector<ir::Id> moved_;
};

// spell_out_attention.cpp: a softmax, or its gradient, in other primitives.
ir::Value spelled_out_softmax(const ir::Node& node, Rebuilder& moved);

// Replaces the results of each attention that `is_chosen(node)` by `make(its operands)`, and spells
// out each softmax that is chosen.
template <class Choose, class Make>
bool replace_attention(ir::Graph& graph, Choose is_chosen, Make make) {
  const auto is_replaced = [&](const ir::Node& n) {
    return (is_attention(n.op) || is_softmax(n.op)) && is_chosen(n);
  };
  if (std::ranges::none_of(graph.nodes, is_replaced)) return false;
  Rebuilder moved(graph);
  std::map<ir::Id, ir::Values> results;
  moved.run([&](ir::Id id) {
    const ir::Node& node = graph[id];
    if (is_replaced(node)) {
      if (is_softmax(node.op)) return spelled_out_softmax(node, moved);
      const auto operand = [&](int i) { return moved[node.operands[i]]; };
      return (results[id] = make(ir::Attention<ir::Value>::of(node, operand)))[0];
    }
    const auto call = node.op == ir::Op::Result ? results.find(node.operands[0]) : results.end();
    return call != results.end() ? call->second[node.attrs[0]] : ir::Value();
  });
  return true;
}

}  // namespace lazuli::passes
