// Identities that hold bit for bit, such as x * 1.
#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

using ir::DType;
using ir::Id;
using ir::Op;

bool holds_exactly(DType wide, DType narrow) {
  if (narrow == DType::Bool) return true;
  if (is_float(wide) != is_float(narrow)) return false;
  return size_of(wide) > size_of(narrow);
}

Id simplified(const ir::Graph& graph, Id id) {
  const ir::Node& node = graph[id];
  if (node.operands.empty()) return id;
  const Id x = node.operands[0];
  const ir::Node& first = graph[x];
  const auto is = [&](int operand, int64_t number) {
    const ir::Node& other = graph[node.operands[operand]];
    return other.op == Op::Constant && other.attrs[0] == convert(number, DType::I64, other.dtype);
  };
  const auto unless_broadcast = [&](Id kept) {
    return graph[kept].shape == node.shape ? kept : id;
  };
  switch (node.op) {
    case Op::Mul: return is(0, 1) ? node.operands[1] : is(1, 1) ? x : id;
    case Op::Div: return is(1, 1) ? x : id;
    // For floats, adding zero clears the sign of -0.0.
    case Op::Add: return !is_float(node.dtype) && is(1, 0) ? x : id;
    case Op::Sub: return is(1, 0) ? x : id;
    case Op::Neg:
    case Op::Not: return first.op == node.op ? first.operands[0] : id;
    case Op::Select:
      return first.op == Op::Constant ? unless_broadcast(node.operands[is(0, 1) ? 1 : 2]) : id;
    case Op::Convert:
      return first.op == Op::Convert && graph[first.operands[0]].dtype == node.dtype &&
                     holds_exactly(first.dtype, node.dtype)
                 ? first.operands[0]
                 : id;
    case Op::Reshape:
    case Op::Broadcast: return unless_broadcast(x);
    default: return id;
  }
}

}  // namespace

void simplify(ir::Graph& graph) {
  replace_nodes(graph, [&](Id id) { return simplified(graph, id); });
}

}  // namespace lazuli::passes
