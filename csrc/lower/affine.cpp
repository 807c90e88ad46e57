#include "lower/affine.h"

#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// A depthwise convolution adds up its products of bytes as floats.
bool holds_integers(Value x) {
  const auto operand = [&](int i) { return Value(x.graph(), x.node().operands[i]); };
  switch (x.node().op) {
    case Op::Convert: return !is_float(operand(0).dtype());
    case Op::Reshape:
    case Op::Permute:
    case Op::Reduce: return holds_integers(operand(0));
    case Op::Mul:
      return operand(0).node().op == Op::Convert && holds_integers(operand(0)) &&
             operand(1).node().op == Op::Convert && holds_integers(operand(1));
    default: return false;
  }
}

}  // namespace

Affine Affine::of(Value x) {
  // A convolution's own step, its bias, and a batch norm come to no more.
  constexpr int kMostSteps = 3;
  if (x.dtype() != DType::F32 || x.rank() < 3) return {x};
  const Dims channels = with_size(Dims(x.rank(), 1), 1, x.size(1));
  Small<std::pair<Value, Value>, kMostSteps> steps;
  Value base = x;
  while (!holds_integers(base)) {
    const ir::Node node = base.node();
    if ((node.op != Op::Fma && node.op != Op::Add) || length(steps) == kMostSteps) return {x};
    const auto operand = [&](int i) { return Value(x.graph(), node.operands[i]); };
    for (int i = 1; i < length(node.operands); ++i) {
      if (ir::broadcast_shapes(operand(i).shape(), channels) != channels) return {x};
    }
    steps.push_back(node.op == Op::Fma ? std::pair(operand(1), operand(2))
                                       : std::pair(Value(), operand(1)));
    base = operand(0);
  }
  if (base.shape() != x.shape()) return {x};
  Affine all{base};
  for (const auto& [factor, addend] : reversed(steps)) all = all.then(factor, addend);
  return all;
}

Affine Affine::then(Value factor, Value addend) const {
  Affine next = *this;
  if (factor) next.scale = scale ? scale * factor : factor;
  if (factor && offset) next.offset = offset * factor;
  if (addend) next.offset = next.offset ? next.offset + addend : addend;
  return next;
}

Value Affine::value() const {
  if (scale && offset) return fma(base, scale, offset);
  return scale ? base * scale : offset ? base + offset : base;
}

}  // namespace lazuli::lower
