// Turns an exported graph into a StableHLO program.
#include "fx/export.h"

#include <c10/util/Exception.h>

#include "ir/arithmetic.h"
#include "ir/repeat.h"
#include "passes/passes.h"
#include "runtime/compile.h"
#include "stablehlo/emit.h"

namespace lazuli::fx {
namespace {

// StableHLO cannot raise, so the checks become one more output. Returns the origin of each.
std::vector<int> return_first_failure(ir::Graph& graph) {
  std::vector<int> origins;
  std::vector<ir::Id> flags;
  for (const ir::Node& node : graph.nodes) {
    if (node.op != ir::Op::Check) continue;
    const ir::Node& flag = graph[node.operands[0]];
    if (flag.op == ir::Op::Constant && flag.attrs[0] == 0) continue;
    origins.push_back(node.origin);
    flags.push_back(node.operands[0]);
  }
  if (flags.empty()) return origins;
  ir::Value first = ir::constant(graph, ir::DType::I64, 0);
  for (int i = length(flags); i > 0; --i)
    first =
        ir::where(ir::Value(graph, flags[i - 1]), ir::constant(graph, ir::DType::I64, i), first);
  graph.outputs.push_back({first.id()});
  return origins;
}

}  // namespace

std::pair<std::string, std::vector<int>> export_stablehlo(const Template& graph,
                                                          const std::vector<View>& inputs,
                                                          const std::vector<View>& outputs,
                                                          const std::vector<int64_t>& values) {
  std::vector<View> views = inputs;
  views.insert(views.end(), outputs.begin(), outputs.end());
  const trace::Trace trace = graph.bind(values, views);
  for (const trace::Trace::Node& node : trace.nodes) {
    TORCH_CHECK_VALUE(lower::is_lowered(*node.signature, lower::Venue::OffHost), "cannot export ",
                      node.signature->text(), ", which only ATen can run");
  }
  lower::Lowered lowered = lower::lower(trace, {}, lower::Venue::OffHost);
  ir::Graph& pure = lowered.graph;

  // Every input is an argument, used or not, and every output a result, even if it is empty.
  std::vector<ir::Output> results;
  for (const View& view : outputs) {
    const ir::DType dtype = *trace::ir_type(view.dtype);
    const auto at =
        std::ranges::find(lowered.output_slots, view.slot) - lowered.output_slots.begin();
    ir::Value value = at < length(pure.outputs) ? ir::Value(pure, pure.outputs[at].value)
                                                : broadcast(constant(pure, dtype, 0), {0});
    if (value.dtype() != dtype) value = bitcast(reshape(value, {value.numel()}), dtype);
    results.push_back({value.id()});
  }
  pure.outputs = results;
  passes::optimize(pure, passes::AttentionSupport::off_host());
  // A lowering may also decline a call for the values of its numbers.
  for (const ir::Node& node : pure.nodes) {
    TORCH_CHECK_VALUE(node.op != ir::Op::Extern || ir::Repeat::of(pure, node) != nullptr,
                      "cannot export ", pure.externs[node.attrs[0]]->name(),
                      ", which only ATen can run with these arguments");
  }
  std::vector<int> checks = return_first_failure(pure);

  stablehlo::Function function = stablehlo::whole(pure);
  const auto used = std::exchange(function.arguments, {});
  for (const View& view : inputs) {
    const trace::Layout layout = view.bind(values);
    const ir::DType dtype = *trace::ir_type(view.dtype);
    const auto is_it = [&](const auto& port) { return pure[port.value].attrs[0] == view.slot; };
    const auto found = std::ranges::find_if(used, is_it);
    const ir::Id id =
        found != used.end() ? found->value : input(pure, view.slot, dtype, layout.numel()).id();
    function.arguments.push_back({id, layout.sizes, -1, dtype});
  }
  for (int i = 0; i < length(outputs); ++i)
    function.results[i].shape = outputs[i].bind(values).sizes;
  if (!checks.empty()) function.results.back().shape = {};
  function.num_params = 0;
  stablehlo::Options options = runtime::precisions(lower::Venue::OffHost);
  options.params = trace.params;
  return {emit(pure, function, options), std::move(checks)};
}

}  // namespace lazuli::fx
