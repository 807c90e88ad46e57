// The scalar primitives, with the meanings that ir/op.h gives them.
#include <cmath>

#include "base/error.h"
#include "stablehlo/builder.h"

namespace lazuli::stablehlo {
namespace {

// Null where no single operation serves.
const char* counterpart(Op op) {
  switch (op) {
    case Op::Exp: return "exponential";
    case Op::Expm1: return "exponential_minus_one";
    case Op::Log: return "log";
    case Op::Log1p: return "log_plus_one";
    case Op::Sin: return "sine";
    case Op::Cos: return "cosine";
    case Op::Tan: return "tan";
    case Op::Tanh: return "tanh";
    case Op::Asin: return "chlo.asin";
    case Op::Acos: return "chlo.acos";
    case Op::Atan: return "chlo.atan";
    case Op::Sinh: return "chlo.sinh";
    case Op::Cosh: return "chlo.cosh";
    case Op::Asinh: return "chlo.asinh";
    case Op::Acosh: return "chlo.acosh";
    case Op::Atanh: return "chlo.atanh";
    case Op::Erf: return "chlo.erf";
    case Op::Erfc: return "chlo.erfc";
    case Op::Lgamma: return "chlo.lgamma";
    case Op::NextAfter: return "chlo.next_after";
    case Op::Pow: return "power";
    case Op::Atan2: return "atan2";
    case Op::Neg: return "negate";
    case Op::Abs: return "abs";
    case Op::Not: return "not";
    case Op::Sqrt: return "sqrt";
    case Op::Floor: return "floor";
    case Op::Ceil: return "ceil";
    case Op::Round: return "round_nearest_even";
    case Op::Add: return "add";
    case Op::Sub: return "subtract";
    case Op::Mul: return "multiply";
    case Op::Div: return "divide";
    case Op::Rem: return "remainder";
    case Op::Min: return "minimum";
    case Op::Max: return "maximum";
    case Op::And: return "and";
    case Op::Or: return "or";
    case Op::Xor: return "xor";
    case Op::Shl: return "shift_left";
    case Op::Shr: return "shift_right_arithmetic";
    case Op::Select: return "select";
    default: return nullptr;
  }
}

Tensor convert(Builder& b, Tensor x, DType to) {
  if (x.dtype == to) return x;
  if (is_half(x.dtype) || is_half(to)) x = b.convert(x, DType::F32);
  if (to == DType::Bool) return b.compare("NE", x, b.like(x, 0));
  // XLA saturates, where eager goes through a wider integer and wraps.
  if (is_float(x.dtype) && !is_float(to) && size_of(to) < 4) x = b.convert(x, DType::I32);
  return b.convert(x, to);
}

// Exact at the powers of the base, which programs then round down.
Tensor logarithm(Builder& b, const Tensor& x, double base) {
  const Tensor y = b.map("multiply", {b.map("log", {x}), b.like(x, 1 / std::log(base))});
  const Tensor whole = b.map("round_nearest_even", {y});
  const Tensor exact = b.compare("EQ", b.map("power", {b.like(x, base), whole}), x);
  return b.map("select", {exact, whole, y});
}

Tensor hypotenuse(Builder& b, const Tensors& x) {
  const Tensors sides{b.map("abs", {x[0]}), b.map("abs", {x[1]})};
  const Tensor longer = b.map("maximum", sides);
  const Tensor one = b.like(longer, 1);
  const Tensor divisor = b.map("select", {b.compare("EQ", longer, b.like(one, 0)), one, longer});
  const Tensor ratio = b.map("divide", {b.map("minimum", sides), divisor});
  const Tensor scale = b.map("sqrt", {b.map("add", {one, b.map("multiply", {ratio, ratio})})});
  const Tensor infinity = b.like(one, INFINITY);
  const Tensor infinite =
      b.map("or", {b.compare("EQ", sides[0], infinity), b.compare("EQ", sides[1], infinity)});
  return b.map("select", {infinite, infinity, b.map("multiply", {longer, scale})});
}

Tensor on_bools(Builder& b, Op op, const Tensors& x) {
  if (op == Op::Add || op == Op::Max) return b.map("or", x);
  if (op == Op::Mul || op == Op::Min) return b.map("and", x);
  Tensors bytes;
  for (const Tensor& operand : x) bytes.push_back(b.convert(operand, DType::U8));
  const Tensor result = elementwise(b, op, DType::U8, bytes);
  return b.convert(b.map("and", {result, b.like(result, 1)}), DType::Bool);
}

}  // namespace

Tensor elementwise(Builder& b, Op op, DType dtype, const Tensors& x) {
  switch (op) {
    case Op::Convert: return convert(b, x[0], dtype);
    case Op::Reinterpret: return b.bitcast(x[0], dtype, x[0].shape);
    case Op::Eq: return b.compare("EQ", x[0], x[1]);
    case Op::Ne: return b.compare("NE", x[0], x[1]);
    case Op::Lt: return b.compare("LT", x[0], x[1]);
    case Op::Le: return b.compare("LE", x[0], x[1]);
    case Op::Exp2: return b.map("power", {b.like(x[0], 2), x[0]});
    case Op::Log2: return logarithm(b, x[0], 2);
    case Op::Log10: return logarithm(b, x[0], 10);
    case Op::Hypot: return hypotenuse(b, x);
    case Op::Trunc:
      return b.map("select",
                   {b.compare("LT", x[0], b.like(x[0], 0)), b.map("ceil", x), b.map("floor", x)});
    case Op::Fma:
      return elementwise(b, Op::Add, dtype, {elementwise(b, Op::Mul, dtype, {x[0], x[1]}), x[2]});
    case Op::Not:
    case Op::And:
    case Op::Or:
    case Op::Xor:
    case Op::Select: return b.map(counterpart(op), x);
    default: break;
  }
  if (dtype == DType::Bool) return on_bools(b, op, x);
  if (dtype == DType::U8 && op == Op::Abs) return x[0];
  if (dtype == DType::U8 && op == Op::Shr) return b.map("shift_right_logical", x);
  LAZULI_ASSERT(counterpart(op) != nullptr);
  Tensor result = b.map(counterpart(op), x);
  if (is_float(dtype) || (op != Op::Div && op != Op::Rem)) return result;
  const Tensor zero = b.like(result, 0);
  return b.map("select", {b.compare("EQ", x[1], zero), zero, result});
}

}  // namespace lazuli::stablehlo
