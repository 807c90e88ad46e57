// Interval analysis of the integers.
#include "passes/passes.h"

namespace lazuli::passes {
namespace {

using ir::DType;
using ir::Op;

struct Interval {
  __extension__ using Bound = __int128;  // It holds any product of two words.
  Bound low, high;

  static Interval of(DType dtype) {
    if (dtype == DType::Bool) return {0, 1};
    if (dtype == DType::U8) return {0, UINT8_MAX};
    const Bound half = Bound{1} << (8 * size_of(dtype) - 1);
    return {-half, half - 1};
  }
  static Interval of_test(bool always, bool never) { return {always ? 1 : 0, never ? 0 : 1}; }
  [[nodiscard]] Interval hull(Interval other) const {
    return {std::min(low, other.low), std::max(high, other.high)};
  }
};

// As if nothing wrapped around. The node is no float.
Interval unwrapped(const ir::Graph& graph, const ir::Node& node, std::span<const Interval> known) {
  const Interval any = Interval::of(node.dtype);
  if (node.op == Op::Constant) return {node.attrs[0], node.attrs[0]};
  if (node.op == Op::Iota) return {0, node.numel() - 1};
  if (node.operands.empty()) return any;
  const ir::Node& first = graph[node.operands[0]];
  if (node.op == Op::Argsort) return {0, first.shape.back() - 1};
  if (is_float(first.dtype) || first.numel() == 0) return any;
  const Interval a = known[node.operands[0]];
  const Interval b = node.operands.size() > 1 ? known[node.operands[1]] : a;
  const bool is_bool = node.dtype == DType::Bool;
  if (is_view(node.op) || node.op == Op::Gather) return a;
  switch (node.op) {
    case Op::Convert: return a;
    case Op::Pad:
    case Op::Update: return a.hull(b);
    case Op::Concat:
      return std::accumulate(node.operands.begin(), node.operands.end(), a,
                             [&](Interval all, ir::Id part) { return all.hull(known[part]); });
    case Op::Select: return b.hull(known[node.operands[2]]);
    case Op::Reduce:
    case Op::Scan: {
      const auto combine = static_cast<Op>(node.attrs[0]);
      return combine == Op::Min || combine == Op::Max ? a : any;
    }
    case Op::Add: return {a.low + b.low, a.high + b.high};
    case Op::Sub: return {a.low - b.high, a.high - b.low};
    case Op::Mul: {
      const auto [low, high] =
          std::minmax({a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high});
      return {low, high};
    }
    case Op::And:
    case Op::Min:
      if (node.op == Op::And && !is_bool) return any;
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Or:
    case Op::Max:
      if (node.op == Op::Or && !is_bool) return any;
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case Op::Not: return is_bool ? Interval{1 - a.high, 1 - a.low} : any;
    case Op::Lt: return Interval::of_test(a.high < b.low, a.low >= b.high);
    case Op::Le: return Interval::of_test(a.high <= b.low, a.low > b.high);
    case Op::Eq: return Interval::of_test(false, a.high < b.low || b.high < a.low);
    default: return any;
  }
}

}  // namespace

void drop_proven_checks(ir::Graph& graph) {
  const auto last =
      std::ranges::find(graph.nodes.rbegin(), graph.nodes.rend(), Op::Check, &ir::Node::op).base();
  std::vector<Interval> known(last - graph.nodes.begin());
  for (ir::Id id = 0; id < length(known); ++id) {
    ir::Node& node = graph[id];
    if (node.op == Op::Check && known[node.operands[0]].high == 0)
      node = {.op = Op::Constant, .dtype = DType::Bool, .origin = node.origin, .attrs = {0}};
    if (is_float(node.dtype)) continue;
    const Interval any = Interval::of(node.dtype);
    const Interval found = unwrapped(graph, node, known);
    known[id] = found.low >= any.low && found.high <= any.high ? found : any;
  }
}

}  // namespace lazuli::passes
