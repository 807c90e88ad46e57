#include "lower/affine.h"

#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

Value unviewed(Value x) {
  while (is_view(x.node().op)) x = operand_of(x, 0);
  return x;
}

bool is_converted_from(Value x, Op op) {
  return x.node().op == Op::Convert && unviewed(operand_of(x, 0)).node().op == op;
}

// A depthwise one adds up its products as floats, and finds its filter's bytes in words.
bool is_integer_convolution(Value x) {
  x = unviewed(x);
  if (x.node().op != Op::Reduce) return is_converted_from(x, Op::CodedDot);
  const Value terms = operand_of(x, 0);
  return terms.node().op == Op::Mul && is_converted_from(operand_of(terms, 1), Op::Bitcast);
}

}  // namespace

Affine Affine::of(Value x) {
  // A convolution's own step, its bias, and a batch norm come to no more.
  constexpr int kMostSteps = 3;
  if (x.dtype() != DType::F32 || x.rank() < 3) return {x};
  const Dims channels = with_size(Dims(x.rank(), 1), 1, x.size(1));
  Small<std::pair<Value, Value>, kMostSteps> steps;
  Value base = x;
  while (!is_integer_convolution(base)) {
    const ir::Node node = base.node();
    if ((node.op != Op::Fma && node.op != Op::Add) || length(steps) == kMostSteps) return {x};
    const auto operand = [&](int i) { return operand_of(base, i); };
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
