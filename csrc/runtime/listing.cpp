// Prints a trace's graph, plan or kernels for dumps and reports.
#include "runtime/listing.h"

#include "base/text.h"
#include "observe/host.h"
#include "passes/passes.h"
#include "stablehlo/emit.h"

namespace lazuli::runtime {

std::string graph_listing(const Snapshot& snapshot, const std::string& format,
                          const std::string& title, bool passes) {
  const host::AtWork at_work;
  std::vector<std::string> notes;
  notes.reserve(snapshot.trace.nodes.size());
  for (const trace::Trace::Node& node : snapshot.trace.nodes) {
    notes.push_back(node.signature->op->name +
                    (node.source != nullptr ? " at " + node.source->line : ""));
  }
  const auto print = [&](const ir::Graph& graph, const std::string& heading) {
    if (format == "stablehlo") {
      ir::Graph plain = graph;
      passes::spell_out_attention(plain, passes::AttentionSupport::off_host());
      return (heading.empty() ? "" : "// " + on_one_line(heading) + "\n") +
             emit(plain, stablehlo::whole(plain), {matmul_precision(), {}, notes});
    }
    return format == "dot" ? to_dot(graph, notes, heading) : to_text(graph, notes, heading);
  };
  if (!passes) return print(optimized(snapshot.trace, snapshot.varying).graph, title);
  std::string text;
  optimized(snapshot.trace, snapshot.varying, [&](const ir::Graph& graph, const char* pass) {
    text += print(graph, pass == nullptr ? title + ", as lowered" : str(title, ", after ", pass));
  });
  return text;
}

std::string cpu_listing(const Snapshot& snapshot, const std::string& form, bool example) {
  const host::AtWork at_work;
  return cpu::listing(optimized(snapshot.trace, snapshot.varying).graph, cpu_options(), form,
                      example);
}

}  // namespace lazuli::runtime
