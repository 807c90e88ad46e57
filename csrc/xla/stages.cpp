#include "xla/stages.h"

namespace lazuli::xla {
namespace {

using ir::Id;
using ir::Op;
using stablehlo::Function;

// Repeating it in each stage is cheaper than handing it on.
bool is_free(const ir::Node& node) { return node.operands.empty() || is_view(node.op); }

class Splitter {
 public:
  explicit Splitter(const ir::Graph& graph)
      : graph_(graph),
        owner_(graph.size(), -1),
        seen_in_(graph.size(), -1),
        handed_(graph.size()) {}

  std::vector<Stage> stages;

  [[nodiscard]] Function::Port port(Id id) const { return {id, {graph_[id].numel()}}; }

  // Adds a stage that computes whatever `wanted` needs and no earlier one has.
  Stage& add(std::vector<Id> wanted) {
    const int number = length(stages);
    Function& function = stages.emplace_back().function;
    while (!wanted.empty()) {
      const Id id = wanted.back();
      wanted.pop_back();
      if (std::exchange(seen_in_[id], number) == number) continue;
      const ir::Node& node = graph_[id];
      if (comes_from_host(id) || (owner_[id] >= 0 && !is_free(node))) {
        function.arguments.push_back(port(id));
        hand_on(id);
      } else {
        owner_[id] = number;
        function.body.push_back(id);
        wanted.insert(wanted.end(), node.operands.begin(), node.operands.end());
      }
    }
    std::ranges::sort(function.body);
    function.num_params = stablehlo::params_used(graph_, function.body);
    return stages.back();
  }

  // Adds a stage after which the host can read these values.
  Stage& add_for_host(std::vector<Id> wanted) {
    std::erase_if(wanted, [&](Id id) { return comes_from_host(id) || handed_[id]; });
    Stage& stage = add(wanted);
    for (const Id id : wanted) hand_on(id);
    return stage;
  }

 private:
  [[nodiscard]] bool comes_from_host(Id id) const {
    return graph_[id].op == Op::Input || graph_[id].op == Op::Result;
  }

  void hand_on(Id id) {
    if (comes_from_host(id) || handed_[id]) return;
    handed_[id] = true;
    stages[owner_[id]].function.results.push_back(port(id));
  }

  const ir::Graph& graph_;
  std::vector<int> owner_, seen_in_;
  std::vector<bool> handed_;
};

void donate(const ir::Graph& graph, Function& last, const std::vector<int>& dead_inputs) {
  std::vector<bool> taken(graph.outputs.size());
  for (const bool by_size : {false, true}) {
    for (Function::Port& argument : last.arguments) {
      const ir::Node& input = graph[argument.value];
      if (input.op != Op::Input || (by_size && !contains(dead_inputs, input.attrs[0]))) continue;
      for (int i = 0; i < length(taken) && argument.becomes < 0; ++i) {
        const auto& [value, replaces] = graph.outputs[i];
        if (taken[i] || (!by_size && replaces != input.attrs[0])) continue;
        if (graph[value].dtype != input.dtype || graph[value].numel() != input.numel()) continue;
        argument.becomes = i;
        taken[i] = true;
      }
    }
  }
}

}  // namespace

std::vector<Stage> split_into_stages(const ir::Graph& graph, const std::vector<int>& dead_inputs) {
  Splitter splitter(graph);
  std::vector<Id> flags;
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (node.op == Op::Check) flags.push_back(node.operands[0]);
    if (node.op != Op::Extern) continue;
    splitter.add_for_host({node.operands.begin(), node.operands.end()}).call = id;
  }
  if (!flags.empty()) splitter.add_for_host(flags).flags = flags;
  std::vector<Id> outputs;
  outputs.reserve(graph.outputs.size());
  for (const ir::Output& output : graph.outputs) outputs.push_back(output.value);
  Function& last = splitter.add(outputs).function;
  for (const Id id : outputs) last.results.push_back(splitter.port(id));
  donate(graph, last, dead_inputs);
  return std::move(splitter.stages);
}

}  // namespace lazuli::xla
