// Prints a trace's graph, plan or kernels for dumps and reports.
#include "runtime/listing.h"

#include "base/text.h"
#include "observe/host.h"
#include "passes/passes.h"
#include "runtime/pieces.h"
#include "stablehlo/emit.h"

namespace lazuli::runtime {

std::string graph_listing(const Snapshot& snapshot, const std::string& format,
                          const std::string& title, bool passes, const std::string& platform) {
  const host::AtWork at_work;
  const lower::Venue where = platform.empty() ? venue() : venue_of(platform);
  std::vector<std::string> notes;
  notes.reserve(snapshot.trace.nodes.size());
  for (const trace::Trace::Node& node : snapshot.trace.nodes) {
    notes.push_back(node.signature->op->name +
                    (node.source != nullptr ? " at " + node.source->line : ""));
  }
  ir::Shardings shardings;
  const auto print = [&](const ir::Graph& graph, const std::string& heading) {
    if (format == "stablehlo") {
      ir::Graph plain = graph;
      passes::spell_out_attention(plain, passes::AttentionSupport::off_host());
      stablehlo::Options options = precisions(where);
      options.notes = notes;
      return (heading.empty() ? "" : "// " + on_one_line(heading) + "\n") +
             emit(plain, stablehlo::whole(plain, shardings), options);
    }
    return format == "dot" ? to_dot(graph, notes, heading) : to_text(graph, notes, heading);
  };
  if (!passes) {
    const lower::Lowered lowered = optimized(snapshot.trace, snapshot.varying, where);
    shardings = lowered.shardings;
    return print(lowered.graph, title);
  }
  std::string text;
  optimized(snapshot.trace, snapshot.varying, where, [&](const ir::Graph& graph, const char* pass) {
    text += print(graph, pass == nullptr ? title + ", as lowered" : str(title, ", after ", pass));
  });
  return text;
}

std::string cpu_listing(const Snapshot& snapshot, const std::string& form, bool example) {
  const host::AtWork at_work;
  const auto [forms, pieces] = cut_into_pieces(snapshot.trace, snapshot.varying);
  const cpu::CompileOptions options = example ? cpu_options() : cpu_options(snapshot.trace);
  std::string text;
  for (int i = 0; i < length(forms); ++i) {
    Dims starts;
    for (const Pieces::Piece& piece : pieces) {
      if (piece.form == i) starts.push_back(piece.first_node);
    }
    if (pieces.size() > 1) {
      text += str(form == "llvm" ? "; " : "# ", "a piece of ", forms[i].trace.nodes.size(),
                  " operators, from operator ", join(starts, ", "), "\n");
    }
    text += cpu::listing(optimized(forms[i].trace, forms[i].varying, venue()).graph, options, form,
                         example);
  }
  return text;
}

}  // namespace lazuli::runtime
