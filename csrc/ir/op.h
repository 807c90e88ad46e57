#pragma once

#include <array>
#include <cstdint>

namespace lazuli::ir {

// clang-format off
// Functions of one float that the C library defines: X(primitive, C name).
#define LAZULI_MATH_OPS(X) \
  X(Exp, exp) X(Exp2, exp2) X(Expm1, expm1) X(Log, log) X(Log2, log2) X(Log10, log10) \
  X(Log1p, log1p) X(Sin, sin) X(Cos, cos) X(Tan, tan) X(Asin, asin) X(Acos, acos) X(Atan, atan) \
  X(Sinh, sinh) X(Cosh, cosh) X(Tanh, tanh) X(Asinh, asinh) X(Acosh, acosh) X(Atanh, atanh) \
  X(Erf, erf) X(Erfc, erfc) X(Lgamma, lgamma)

// The same, of two floats.
#define LAZULI_BINARY_MATH_OPS(X) \
  X(Pow, pow) X(Atan2, atan2) X(Hypot, hypot) X(NextAfter, nextafter)

// The other scalar functions. Integers wrap. Div and Rem truncate, and give 0 for an integer
// divisor of 0. Min and Max keep NaN. A shift by the width or more, or by less than 0, shifts
// every bit out. Round goes to even. Reinterpret keeps the bits of a type of the same size.
#define LAZULI_SCALAR_OPS(X) \
  X(Neg, neg) X(Abs, abs) X(Not, not) X(Sqrt, sqrt) X(Floor, floor) X(Ceil, ceil) \
  X(Trunc, trunc) X(Round, round) X(Convert, convert) X(Reinterpret, reinterpret) X(Add, add) \
  X(Sub, sub) X(Mul, mul) X(Div, div) X(Rem, rem) X(Min, min) X(Max, max) X(And, and) X(Or, or) \
  X(Xor, xor) X(Shl, shl) X(Shr, shr) X(Eq, eq) X(Ne, ne) X(Lt, lt) X(Le, le) X(Select, select) \
  X(Fma, fma)

// Primitives on whole arrays. Their operands and attributes are given in value.h.
#define LAZULI_ARRAY_OPS(X) \
  X(Input, input) X(Constant, constant) X(Param, param) X(Iota, iota) X(Reshape, reshape) \
  X(Permute, permute) X(Broadcast, broadcast) X(Slice, slice) X(Window, window) \
  X(Bitcast, bitcast) X(Pad, pad) X(Concat, concat) X(Update, update) X(Gather, gather) \
  X(Scatter, scatter) X(Reduce, reduce) X(Scan, scan) X(Dot, dot) X(Conv, conv) \
  X(ConvFilterGrad, conv_filter_grad) X(Extern, extern_call) X(Result, result) X(Check, check)
// clang-format on

#define LAZULI_OPS(X) \
  LAZULI_MATH_OPS(X) LAZULI_BINARY_MATH_OPS(X) LAZULI_SCALAR_OPS(X) LAZULI_ARRAY_OPS(X)

enum class Op : uint8_t {
#define X(op, text) op,
  LAZULI_OPS(X)
#undef X
};

constexpr const char* name(Op op) {
#define X(op, text) #text,
  return std::array{LAZULI_OPS(X)}[static_cast<int>(op)];
#undef X
}

constexpr bool is_elementwise(Op op) { return op < Op::Input; }
constexpr bool is_math(Op op) { return op < Op::Neg; }
constexpr bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }
constexpr bool is_view(Op op) { return op >= Op::Reshape && op <= Op::Window; }

// The number of operands of an elementwise primitive.
constexpr int arity(Op op) {
  if (op >= Op::Select) return 3;
  return op >= Op::Add || (op >= Op::Pow && op < Op::Neg) ? 2 : 1;
}

// How Scatter combines when it only overwrites. It, Reduce and Scan also take Add, Mul, Min, Max.
constexpr Op kReplace = Op::Select;

}  // namespace lazuli::ir
