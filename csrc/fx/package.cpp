// Lowers a model's traced graphs for the packager.
#include "fx/package.h"

#include <c10/util/Exception.h>

#include <set>

#include "base/text.h"
#include "ir/custom_call.h"
#include "ir/repeat.h"
#include "ir/routine.h"
#include "lower/lower.h"
#include "passes/passes.h"
#include "runtime/compile.h"

namespace lazuli::fx {
namespace {

Words values_for(const PackageGraph& traced, int64_t set) {
  Words values = traced.values;
  const int open = length(traced.open_terms);
  for (int i = 0; i < open; ++i) values[traced.open_terms[i]] = traced.open_values[set * open + i];
  return values;
}

trace::Trace trace_of(const PackageGraph& traced, DimsRef values) {
  std::vector<View> views = traced.inputs;
  views.insert(views.end(), traced.outputs.begin(), traced.outputs.end());
  for (const auto& [number, view] : traced.held) views.push_back(view);
  return traced.graph.bind(values, views);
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
    if (node.op != ir::Op::Extern || ir::Repeat::of(graph, node) != nullptr ||
        ir::call_of<ir::Routine>(graph, node) != nullptr)
      continue;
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

packager::Example lowered_example(const PackageGraph& traced, int64_t set,
                                  std::span<const packager::Label> labels,
                                  std::span<const packager::Held> held) {
  const Words values = values_for(traced, set);
  trace::Trace trace = trace_of(traced, values);
  packager::Example result{.held_numbers = std::vector<int>(held.size(), -1)};
  const auto described = [&](const View& view) {
    const trace::Layout layout = view.bind(values);
    return packager::Tensor{*trace::ir_type(layout.dtype),
                            {layout.sizes.begin(), layout.sizes.end()}};
  };
  const auto take = [&](const std::string& name, const View& view, bool changes) {
    const trace::Layout layout = view.bind(values);
    TORCH_CHECK_VALUE(
        trace.slots[view.slot].bytes <= (layout.numel() > 0 ? layout.span_bytes() : 0),
        "cannot package a model that reads beyond the end of ", name);
    trace.slots[view.slot].changing = changes;
    return view.slot;
  };
  for (int i = 0; i < length(traced.inputs); ++i) {
    result.inputs.push_back(described(traced.inputs[i]));
    result.input_numbers.push_back(
        take(labels.empty() ? "an operand of a branch or a loop" : labels[i].name, traced.inputs[i],
             true));
  }
  for (const auto& [number, view] : traced.held)
    result.held_numbers[number] = take(held[number].name, view, held[number].is_state);

  lower::Lowered lowered = lower::lower(trace, {}, lower::Venue::Package);
  passes::optimize(lowered.graph, {.has_flash = true, .has_bf16_products = true});
  refuse_calls(lowered.graph, trace);
  result.graph = std::move(lowered.graph);
  result.params = trace.params;
  lowered.assumptions.append_digits(result.params);
  const std::vector<int>& slots = lowered.output_slots;
  for (const View& output : traced.outputs) {
    result.outputs.push_back(described(output));
    const auto at = std::ranges::find(slots, output.slot);
    result.output_numbers.push_back(at == slots.end() ? -1 : static_cast<int>(at - slots.begin()));
  }
  result.origins.resize(trace.nodes.size());
  for (const ir::Node& node : result.graph.nodes) {
    if (node.origin >= 0 && result.origins[node.origin].empty())
      result.origins[node.origin] = origin_text(trace.nodes[node.origin]);
  }
  for (const PackageGraph& body : traced.bodies) {
    result.bodies.push_back(lowered_example(body, set, {}, held));
    TORCH_CHECK_VALUE(
        std::ranges::all_of(result.bodies.back().graph.outputs,
                            [](const ir::Output& output) { return output.replaces < 0; }),
        "cannot package a branch or a loop that writes to a tensor from outside: have it return a "
        "new one");
  }
  return result;
}

packager::Family lowered_family(PackageFamily family, const std::vector<packager::Held>& held) {
  packager::Family result = std::move(family.described);
  Words set_of_row;
  Words sets(family.graphs.size());
  for (const int graph : family.graph_of_row) set_of_row.push_back(graph < 0 ? 0 : sets[graph]++);
  for (int64_t row = 0; row < std::ssize(set_of_row); ++row) {
    int& graph = family.graph_of_row[row];
    if (graph < 0) {
      result.grid.holes.push_back(row);
      graph = 0;
    } else if (set_of_row[row] == 0 || set_of_row[row] == sets[graph] - 1) {
      result.probes.push_back(row);
    }
  }
  result.example = [family = std::move(family), set_of_row, labels = result.inputs,
                    held](int64_t row) {
    return lowered_example(family.graphs[family.graph_of_row[row]], set_of_row[row], labels, held);
  };
  return result;
}

}  // namespace

std::unique_ptr<packager::Writer> package_writer(int descriptor, packager::Model model,
                                                 std::vector<PackageFamily> families,
                                                 const std::vector<std::string>& targets,
                                                 int threads) {
  for (const PackageFamily& family : families) {
    for (const PackageGraph& traced : family.graphs) {
      const trace::Trace trace = trace_of(traced, values_for(traced, 0));
      for (const auto& [number, view] : traced.held)
        model.held[number].is_state |= trace.slots[view.slot].written;
    }
  }
  refuse_shared_state(model.held);
  for (PackageFamily& family : families)
    model.families.push_back(lowered_family(std::move(family), model.held));
  const cpu::CompileOptions host = runtime::cpu_options();
  return std::make_unique<packager::Writer>(
      descriptor, std::move(model),
      packager::Options{targets, threads, host.threads, host.vector_bits, host.winograd});
}

}  // namespace lazuli::fx
