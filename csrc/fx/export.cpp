// Turns an exported graph into a StableHLO program.
#include "fx/export.h"

#include <c10/util/Exception.h>

#include "ir/value.h"
#include "passes/passes.h"
#include "runtime/compile.h"
#include "stablehlo/emit.h"

namespace lazuli::fx {

std::string export_stablehlo(const Template& graph, const std::vector<View>& inputs,
                             const std::vector<View>& outputs, const std::vector<int64_t>& values) {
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
  // Nothing could raise, so an index out of range is clamped.
  const ir::Node passes{ir::Op::Constant, ir::DType::Bool, -1, {}, {}, {0}};
  std::ranges::replace_if(
      pure.nodes, [](const ir::Node& n) { return n.op == ir::Op::Check; }, passes);
  passes::optimize(pure, passes::AttentionSupport::off_host());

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
  function.num_params = 0;
  return emit(pure, function, {runtime::matmul_precision(), trace.params});
}

}  // namespace lazuli::fx
