#include "runtime/listing.h"

#include "base/text.h"
#include "passes/passes.h"
#include "stablehlo/emit.h"

namespace lazuli::runtime {

std::string graph_listing(const Snapshot& snapshot, const std::string& format,
                          const std::string& title, bool passes) {
  std::vector<std::string> notes;
  notes.reserve(snapshot.trace.nodes.size());
  for (const trace::Trace::Node& node : snapshot.trace.nodes) {
    notes.push_back(node.signature->op->name +
                    (node.source != nullptr ? " at " + node.source->line : ""));
  }
  ir::Graph graph = lower::lower(snapshot.trace, snapshot.varying).graph;
  const auto print = [&](const std::string& heading) {
    if (format == "stablehlo") {
      return (heading.empty() ? "" : "// " + on_one_line(heading) + "\n") +
             emit(graph, stablehlo::whole(graph), {matmul_precision(), {}, notes});
    }
    return format == "dot" ? to_dot(graph, notes, heading) : to_text(graph, notes, heading);
  };
  std::string text = passes ? print(title + ", as lowered") : "";
  passes::optimize(graph, [&](const char* pass) {
    if (passes) text += print(str(title, ", after ", pass));
  });
  return passes ? text : print(title);
}

std::string kernel_listing(const Snapshot& snapshot, bool assembly) {
  ir::Graph graph = lower::lower(snapshot.trace, snapshot.varying).graph;
  passes::optimize(graph);
  return cpu::listing(graph, cpu_options(), assembly);
}

}  // namespace lazuli::runtime
