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

}  // namespace

std::string type_text(DType dtype, DimsRef shape) {
  return str(name(dtype), "[", join(shape), "]");
}

std::string to_text(const Graph& graph) {
  std::ostringstream out;
  for (Id id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    out << "%" << id << " = " << name(node.op);
    if (!node.operands.empty()) out << " %" << join(node.operands, ", %");
    if (!node.attrs.empty()) out << " {" << attribute_text(graph, node) << "}";
    if (node.op != Op::Extern && node.op != Op::Check) {
      out << " : " << type_text(node.dtype, node.shape);
    }
    out << "\n";
  }
  for (const Output& output : graph.outputs) {
    out << "return %" << output.value;
    if (output.replaces >= 0) out << " in input " << output.replaces;
    out << "\n";
  }
  return out.str();
}

}  // namespace lazuli::ir
