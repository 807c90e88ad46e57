// Graphs as text and as Graphviz.
#include "base/text.h"
#include "ir/graph.h"

namespace lazuli::ir {
namespace {

std::string attribute_text(const Graph& graph, const Node& node) {
  switch (node.op) {
    case Op::Constant:
      return is_float(node.dtype) ? str(to_double(node.attrs[0])) : str(node.attrs[0]);
    case Op::Reduce: return name(static_cast<Op>(node.attrs[0]));
    case Op::Scan: return str(name(static_cast<Op>(node.attrs[0])), ",", node.attrs[1]);
    case Op::Extern: return graph.externs[node.attrs[0]]->name();
    default: return join(node.attrs);
  }
}

std::string node_text(const Graph& graph, Id id) {
  const Node& node = graph[id];
  std::string text = str("%", id, " = ", name(node.op));
  if (!node.operands.empty()) text += " %" + join(node.operands, ", %");
  if (!node.attrs.empty()) text += " {" + attribute_text(graph, node) + "}";
  if (node.op != Op::Extern && node.op != Op::Check) {
    text += " : " + type_text(node.dtype, node.shape);
  }
  return text;
}

std::string output_text(const Output& output) {
  return str("return %", output.value,
             output.replaces >= 0 ? str(" in input ", output.replaces) : "");
}

// For the inside of a quoted label, where Graphviz reads backslashes and HTML entities.
std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : on_one_line(text)) {
    if (c == '"' || c == '\\') result += '\\';
    result += c;
    if (c == '&') result += "amp;";
  }
  return result;
}

}  // namespace

std::string type_text(DType dtype, DimsRef shape) {
  return str(name(dtype), "[", join(shape), "]");
}

std::string to_text(const Graph& graph, std::span<const std::string> notes,
                    const std::string& title) {
  std::ostringstream out;
  if (!title.empty()) out << "## " << on_one_line(title) << "\n";
  int32_t noted = -1;
  for (Id id = 0; id < graph.size(); ++id) {
    const int32_t origin = graph[id].origin;
    if (origin != noted && origin >= 0 && origin < length(notes)) {
      out << "# " << on_one_line(notes[noted = origin]) << "\n";
    }
    out << node_text(graph, id) << "\n";
  }
  for (const Output& output : graph.outputs) out << output_text(output) << "\n";
  return out.str();
}

std::string to_dot(const Graph& graph, std::span<const std::string> notes,
                   const std::string& title) {
  std::ostringstream out;
  out << "digraph {\n  label=\"" << escaped(title) << "\"\n  labelloc=t\n  node [shape=box]\n";
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    out << "  n" << id << " [label=\"" << escaped(node_text(graph, id));
    if (node.origin >= 0 && node.origin < length(notes))
      out << "\\n" << escaped(notes[node.origin]);
    out << "\"]\n";
    for (const Id operand : node.operands) out << "  n" << operand << " -> n" << id << "\n";
  }
  for (int i = 0; i < length(graph.outputs); ++i) {
    out << "  out" << i << " [label=\"" << output_text(graph.outputs[i]) << "\" shape=oval]\n";
    out << "  n" << graph.outputs[i].value << " -> out" << i << "\n";
  }
  out << "}\n";
  return out.str();
}

}  // namespace lazuli::ir
