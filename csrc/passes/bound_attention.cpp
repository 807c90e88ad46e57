// Lets attention skip the keys that a mask hides, where no result could tell.
#include "ir/arithmetic.h"
#include "ir/shaping.h"
#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

using ir::DType;
using ir::kInfinity;
using ir::Op;
using ir::Value;

// The search reads the mask, and every operand once more.
bool is_worth_bounding(const ir::Graph& graph, const ir::Node& node) {
  const auto a =
      ir::Attention<const ir::Node*>::of(node, [&](int i) { return &graph[node.operands[i]]; });
  Dims mask{1};
  for (const ir::Node* part : {a.bias, a.hidden, a.fill}) {
    if (part != nullptr) mask = ir::broadcast_shapes(mask, part->shape);
  }
  const int64_t keys = a.key->shape.end()[-2];
  const int64_t scores = a.query->numel() / a.query->shape.back() * keys;
  // What differs between the heads is a bias for positions, which hides nothing.
  const bool is_shared = length(mask) < 4 || mask.end()[-3] * mask.end()[-4] == 1;
  return !a.few_queries && a.first == nullptr && mask.back() == keys && is_shared &&
         2 * product(mask) <= scores;
}

// A weight of 0 still passes on a NaN or an infinity. These bounds on all products rule that out.
Value has_finite_products(const ir::Attention<Value>& a) {
  const auto size = [](Value x) { return reshape(sum(square(widen(x)), all_dims(x)), {}); };
  const Value values = size(a.value);
  Value bound = size(a.query) * size(a.key) * (square(a.scale) + 1) + values;
  if (a.grad) bound = bound + size(a.grad) * values + size(a.along_output) + square(a.grad_scale);
  const Value finite = bound < kInfinity;
  return a.grad_fill ? finite & eq(a.grad_fill, 0) : finite;
}

ir::Values bounded(ir::Attention<Value> a) {
  Value bias = a.bias ? a.bias : like(a.scale, 0);
  if (a.hidden) bias = where(a.hidden, a.fill, bias);
  const int64_t keys = a.key.size(-2);
  const Value is_seen = ne(bias, -kInfinity);
  const Value position = iota(bias.graph(), keys).to(DType::I32);
  const Value first = reduce(where(is_seen, position, keys), Op::Min, {bias.rank() - 1});
  const Value end = reduce(where(is_seen, position + 1, 0), Op::Max, {bias.rank() - 1});
  const Value finite = has_finite_products(a);
  a.first = where(finite, first, 0);
  a.end = where(finite, end, keys);
  return attend(a);
}

}  // namespace

void bound_attention(ir::Graph& graph) {
  const auto is_chosen = [&](const ir::Node& node) {
    return is_attention(node.op) && is_worth_bounding(graph, node);
  };
  if (!replace_attention(graph, is_chosen, bounded)) return;
  // Layers share their mask, and a gradient its operands.
  merge_common_subexpressions(graph);
  remove_dead_code(graph);
}

}  // namespace lazuli::passes
