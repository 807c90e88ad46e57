// Lowers a model's traced graphs for the packager.
#include "fx/package.h"

#include <c10/util/Exception.h>

#include <set>

#include "base/text.h"
#include "ir/repeat.h"
#include "lower/lower.h"
#include "passes/passes.h"
#include "runtime/compile.h"

namespace lazuli::fx {
namespace {

trace::Trace trace_of(const PackageExample& example) {
  std::vector<View> views;
  for (const auto* named : {&example.inputs, &example.outputs}) {
    for (const auto& [name, view] : *named) views.push_back(view);
  }
  for (const auto& [number, view] : example.held) views.push_back(view);
  return example.graph.bind(example.values, views);
}

void refuse_shared_state(std::span<const packager::Held> held) {
  for (const packager::Held& state : held) {
    for (const packager::Held& other : held.first(state.is_state ? held.size() : 0)) {
      const auto begin = std::max(state.bytes.begin(), other.bytes.begin());
      TORCH_CHECK_VALUE(&state == &other || begin >= std::min(state.bytes.end(), other.bytes.end()),
                        "cannot package a model that writes to ", state.name,
                        ", which shares its memory with ", other.name);
    }
  }
}

void refuse_calls(const ir::Graph& graph, const trace::Trace& trace) {
  std::vector<std::string> lines;
  std::set<std::pair<const trace::Operator*, const Source*>> seen;
  for (const ir::Node& node : graph.nodes) {
    if (node.op != ir::Op::Extern || ir::Repeat::of(graph, node) != nullptr) continue;
    const trace::Trace::Node& call = trace.nodes[node.origin];
    if (!seen.emplace(call.signature->op, call.source).second) continue;
    lines.push_back(str(call.signature->text(), call.source ? " at " + call.source->line : "",
                        call.signature->op->random
                            ? ", which draws random numbers: call eval(), or make them an input"
                            : ""));
  }
  TORCH_CHECK_VALUE(lines.empty(), "cannot package what only ATen can run: ", join(lines, "; "));
}

// The folders of the machine that packages are nothing to the one that runs.
std::string origin_text(const trace::Trace::Node& node) {
  if (node.source == nullptr) return node.signature->op->name;
  const std::string& line = node.source->line;
  return node.signature->op->name + " at " + line.substr(line.rfind('/') + 1);
}

packager::Example lowered_example(const PackageExample& example, trace::Trace trace,
                                  std::span<const packager::Held> held) {
  packager::Example result{.structure = example.structure,
                           .held_numbers = std::vector<int>(held.size(), -1)};
  const auto described = [&](const PackageExample::Named& named) {
    const trace::Layout layout = named.second.bind(example.values);
    return packager::Tensor{
        named.first, *trace::ir_type(layout.dtype), {layout.sizes.begin(), layout.sizes.end()}};
  };
  const auto take = [&](const std::string& name, const View& view, bool changes) {
    const trace::Layout layout = view.bind(example.values);
    TORCH_CHECK_VALUE(
        trace.slots[view.slot].bytes <= (layout.numel() > 0 ? layout.span_bytes() : 0),
        "cannot package a model that reads beyond the end of ", name);
    trace.slots[view.slot].changing = changes;
    return view.slot;
  };
  for (const auto& input : example.inputs) {
    result.inputs.push_back(described(input));
    result.input_numbers.push_back(take(input.first, input.second, true));
  }
  for (const auto& [number, view] : example.held)
    result.held_numbers[number] = take(held[number].name, view, held[number].is_state);

  lower::Lowered lowered = lower::lower(trace, {}, lower::Venue::Package);
  passes::optimize(lowered.graph, {.has_flash = true, .has_bf16_products = true});
  refuse_calls(lowered.graph, trace);
  result.graph = std::move(lowered.graph);
  result.params = trace.params;
  lowered.assumptions.append_digits(result.params);
  const std::vector<int>& slots = lowered.output_slots;
  for (const auto& output : example.outputs) {
    result.outputs.push_back(described(output));
    const auto at = std::ranges::find(slots, output.second.slot);
    result.output_numbers.push_back(at == slots.end() ? -1 : static_cast<int>(at - slots.begin()));
  }
  for (const trace::Trace::Node& node : trace.nodes) result.origins.push_back(origin_text(node));
  return result;
}

}  // namespace

void write_package(int descriptor, const std::vector<PackageExample>& examples,
                   std::vector<packager::Held> held, const std::vector<std::string>& targets,
                   int threads) {
  std::vector<trace::Trace> traces;
  for (const PackageExample& example : examples) {
    traces.push_back(trace_of(example));
    for (const auto& [number, view] : example.held)
      held[number].is_state |= traces.back().slots[view.slot].written;
  }
  refuse_shared_state(held);
  std::vector<packager::Example> lowered;
  lowered.reserve(examples.size());
  for (int i = 0; i < length(examples); ++i)
    lowered.push_back(lowered_example(examples[i], std::move(traces[i]), held));
  const cpu::CompileOptions host = runtime::cpu_options();
  packager::write(descriptor, lowered, held,
                  {targets, threads, host.threads, host.vector_bits, host.winograd});
}

}  // namespace lazuli::fx
