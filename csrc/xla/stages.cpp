#include "xla/stages.h"

#include "ir/arithmetic.h"
#include "ir/custom_call.h"

namespace lazuli::xla {
namespace {

using ir::Id;
using ir::Op;
using stablehlo::Function;

// Repeating it in each stage is cheaper than handing it on.
bool is_free(const ir::Node& node) { return node.operands.empty() || is_view(node.op); }

bool calls_aten(const ir::Graph& graph, const ir::Node& node) {
  return node.op == Op::Extern && call_of<ir::XlaCall>(graph, node) == nullptr;
}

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
      // A custom call's results cannot be handed on together.
      if (comes_from_host(id) || (owner_[id] >= 0 && !is_free(node) && node.op != Op::Extern)) {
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
    const ir::Node& node = graph_[id];
    return node.op == Op::Input ||
           (node.op == Op::Result && calls_aten(graph_, graph_[node.operands[0]]));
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

void merge_checks(ir::Graph& graph) {
  ir::Value any;
  for (Id id = 0, end = graph.size(); id < end; ++id) {
    if (graph[id].op != Op::Check) continue;
    const ir::Value flag(graph, graph[id].operands[0]);
    graph[id] = {.op = Op::Constant, .dtype = ir::DType::Bool, .attrs = {0}};
    any = any ? any | flag : flag;
  }
  if (any) check(any);
}

std::vector<Stage> split_into_stages(const ir::Graph& graph, const std::vector<int>& dead_inputs) {
  Splitter splitter(graph);
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    if (node.op == Op::Check) splitter.add_for_host({node.operands[0]}).flag = node.operands[0];
    if (calls_aten(graph, node))
      splitter.add_for_host({node.operands.begin(), node.operands.end()}).call = id;
  }
  std::vector<Id> outputs;
  outputs.reserve(graph.outputs.size());
  for (const ir::Output& output : graph.outputs) outputs.push_back(output.value);
  Function& last = splitter.add(outputs).function;
  for (const Id id : outputs) last.results.push_back(splitter.port(id));
  donate(graph, last, dead_inputs);
  return std::move(splitter.stages);
}

}  // namespace lazuli::xla
