#pragma once

#include "ir/value.h"

// Arithmetic notation for values. A plain number takes the type of the value beside it.
namespace lazuli::ir {

template <class T>
concept Operand = Number<T> || std::same_as<T, Value>;

template <Operand T>
Value like(Value model, T x) {
  if constexpr (Number<T>) {
    return constant(model.graph(), model.dtype(), x);
  } else {
    return x;
  }
}

#define LAZULI_UNARY(op, function) \
  inline Value function(Value x) { return apply(Op::op, {x}); }
#define LAZULI_BINARY(op, function)        \
  template <Operand T>                     \
  Value function(Value a, T b) {           \
    return apply(Op::op, {a, like(a, b)}); \
  }                                        \
  template <Number T>                      \
  Value function(T a, Value b) {           \
    return apply(Op::op, {like(b, a), b}); \
  }

// clang-format off
LAZULI_MATH_OPS(LAZULI_UNARY)
LAZULI_BINARY_MATH_OPS(LAZULI_BINARY)
LAZULI_UNARY(Neg, operator-) LAZULI_UNARY(Not, operator~) LAZULI_UNARY(Abs, abs)
LAZULI_UNARY(Sqrt, sqrt) LAZULI_UNARY(Floor, floor) LAZULI_UNARY(Ceil, ceil)
LAZULI_UNARY(Trunc, trunc) LAZULI_UNARY(Round, round)
LAZULI_BINARY(Add, operator+) LAZULI_BINARY(Sub, operator-) LAZULI_BINARY(Mul, operator*)
LAZULI_BINARY(Div, operator/) LAZULI_BINARY(Rem, operator%) LAZULI_BINARY(And, operator&)
LAZULI_BINARY(Or, operator|) LAZULI_BINARY(Xor, operator^) LAZULI_BINARY(Shl, operator<<)
LAZULI_BINARY(Shr, operator>>) LAZULI_BINARY(Lt, operator<) LAZULI_BINARY(Le, operator<=)
LAZULI_BINARY(Eq, eq) LAZULI_BINARY(Ne, ne) LAZULI_BINARY(Min, minimum) LAZULI_BINARY(Max, maximum)
// clang-format on
#undef LAZULI_UNARY
#undef LAZULI_BINARY

                                template <Operand T>
                                Value operator>(Value a, T b) {
  return like(a, b) < a;
}

template <Operand T>
Value operator>=(Value a, T b) {
  return like(a, b) <= a;
}

template <Operand T>
Value where(Value condition, Value a, T b) {
  return apply(Op::Select, {condition, a, like(a, b)});
}

template <Number T>
Value where(Value condition, T a, Value b) {
  return where(condition, like(b, a), b);
}

template <Operand B, Operand C>
Value fma(Value a, B b, C c) {
  return apply(Op::Fma, {a, like(a, b), like(a, c)});
}

template <Operand Low, Operand High>
Value clamp(Value x, Low low, High high) {
  return minimum(maximum(x, low), high);
}

inline Value isnan(Value x) { return ne(x, x); }
inline Value square(Value x) { return x * x; }

}  // namespace lazuli::ir
