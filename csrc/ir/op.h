// The primitives, and all that is true of each whatever its operands.
#pragma once

#include <array>
#include <cstdint>

namespace lazuli::ir {

namespace trait {
enum : uint8_t {
  kFloatsOnly = 1,
  kNoFloats = 2,
  kMath = 4,  // The C library defines it.
  kComparison = 8,
  kView = 16,     // It only rearranges its operand's elements.
  kProduct = 32,  // It reads its operands many times, so they have to be in memory.
  kPlaces = 64,   // Elements of its first two operands end up in its result.
};
}  // namespace trait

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

// The other scalar functions: X(primitive, name, operands, traits). Integers wrap. Div and Rem
// truncate, and give 0 for an integer divisor of 0. Min and Max keep NaN. A shift by the width or
// more, or by less than 0, shifts every bit out. Round goes to even. Reinterpret keeps the bits of
// a type of the same size.
#define LAZULI_SCALAR_OPS(X) \
  X(Neg, neg, 1, 0) X(Abs, abs, 1, 0) X(Not, not, 1, kNoFloats) X(Sqrt, sqrt, 1, kFloatsOnly) \
  X(Floor, floor, 1, kFloatsOnly) X(Ceil, ceil, 1, kFloatsOnly) X(Trunc, trunc, 1, kFloatsOnly) \
  X(Round, round, 1, kFloatsOnly) X(Convert, convert, 1, 0) X(Reinterpret, reinterpret, 1, 0) \
  X(Add, add, 2, 0) X(Sub, sub, 2, 0) X(Mul, mul, 2, 0) X(Div, div, 2, 0) X(Rem, rem, 2, 0) \
  X(Min, min, 2, 0) X(Max, max, 2, 0) X(And, and, 2, kNoFloats) X(Or, or, 2, kNoFloats) \
  X(Xor, xor, 2, kNoFloats) X(Shl, shl, 2, kNoFloats) X(Shr, shr, 2, kNoFloats) \
  X(Eq, eq, 2, kComparison) X(Ne, ne, 2, kComparison) X(Lt, lt, 2, kComparison) \
  X(Le, le, 2, kComparison) X(Select, select, 3, 0) X(Fma, fma, 3, 0)

// Primitives on whole arrays: X(primitive, name, traits). value.h gives their operands and
// attributes.
#define LAZULI_ARRAY_OPS(X) \
  X(Input, input, 0) X(Constant, constant, 0) X(Param, param, 0) X(Iota, iota, 0) \
  X(Reshape, reshape, kView) X(Permute, permute, kView) X(Broadcast, broadcast, kView) \
  X(Slice, slice, kView) X(Window, window, kView) X(Bitcast, bitcast, 0) X(Pad, pad, kPlaces) \
  X(Concat, concat, 0) X(Update, update, kPlaces) X(Gather, gather, 0) \
  X(Scatter, scatter, kPlaces) X(Reduce, reduce, 0) X(Scan, scan, 0) X(Dot, dot, kProduct) \
  X(Encode, encode, 0) X(CodedDot, coded_dot, kProduct) \
  X(Conv, conv, kProduct) X(ConvFilterGrad, conv_filter_grad, kProduct) \
  X(ConvInputGrad, conv_input_grad, kProduct) X(GroupedDot, grouped_dot, kProduct) \
  X(Attention, attention, kProduct) X(AttentionGrad, attention_grad, kProduct) \
  X(Softmax, softmax, 0) X(SoftmaxGrad, softmax_grad, 0) \
  X(Argsort, argsort, 0) X(Fft, fft, 0) \
  X(Extern, extern_call, 0) X(Result, result, 0) X(Check, check, 0)

enum class Op : uint8_t {
#define X(op, ...) op,
  LAZULI_MATH_OPS(X) LAZULI_BINARY_MATH_OPS(X) LAZULI_SCALAR_OPS(X) LAZULI_ARRAY_OPS(X)
#undef X
};

struct OpInfo {
  const char* name;
  int arity;  // The number of operands of an elementwise primitive; 0 for the others.
  int traits;
};

namespace trait {
#define UNARY(op, text) OpInfo{#text, 1, kMath | kFloatsOnly},
#define BINARY(op, text) OpInfo{#text, 2, kMath | kFloatsOnly},
#define SCALAR(op, text, arity, traits) OpInfo{#text, arity, traits},
#define ARRAY(op, text, traits) OpInfo{#text, 0, traits},
inline constexpr std::array kTable{LAZULI_MATH_OPS(UNARY) LAZULI_BINARY_MATH_OPS(BINARY)
                                   LAZULI_SCALAR_OPS(SCALAR) LAZULI_ARRAY_OPS(ARRAY)};
#undef UNARY
#undef BINARY
#undef SCALAR
#undef ARRAY
}  // namespace trait
// clang-format on

constexpr const OpInfo& info(Op op) { return trait::kTable[static_cast<int>(op)]; }
constexpr const char* name(Op op) { return info(op).name; }
constexpr int arity(Op op) { return info(op).arity; }
constexpr bool has_trait(Op op, int wanted) { return (info(op).traits & wanted) != 0; }

constexpr bool is_elementwise(Op op) { return arity(op) > 0; }
constexpr bool is_math(Op op) { return has_trait(op, trait::kMath); }
constexpr bool is_comparison(Op op) { return has_trait(op, trait::kComparison); }
constexpr bool is_view(Op op) { return has_trait(op, trait::kView); }
constexpr bool is_product(Op op) { return has_trait(op, trait::kProduct); }
constexpr bool is_attention(Op op) { return op == Op::Attention || op == Op::AttentionGrad; }
constexpr bool is_softmax(Op op) { return op == Op::Softmax || op == Op::SoftmaxGrad; }

// How Scatter combines when it only overwrites. It, Reduce and Scan also take Add, Mul, Min, Max.
constexpr Op kReplace = Op::Select;

}  // namespace lazuli::ir
