// Evaluates and converts single elements.
#include "ir/scalar.h"

#include <llvm/ADT/APFloat.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.h"

namespace lazuli::ir {
namespace {

const llvm::fltSemantics& semantics(DType half) {
  return half == DType::F16 ? llvm::APFloat::IEEEhalf() : llvm::APFloat::BFloat();
}

uint16_t half_bits(double value, DType half) {
  llvm::APFloat number(static_cast<float>(value));  // PyTorch narrows a double in two steps.
  bool inexact = false;
  number.convert(semantics(half), llvm::APFloat::rmNearestTiesToEven, &inexact);
  return number.bitcastToAPInt().getZExtValue();
}

double half_value(uint16_t bits, DType half) {
  return llvm::APFloat(semantics(half), llvm::APInt(16, bits)).convertToDouble();
}

Word wrap(uint64_t value, DType type) {
  if (type == DType::Bool) return static_cast<Word>(value & 1);
  if (type == DType::U8) return static_cast<Word>(value & 0xFF);
  const int spare = 64 - 8 * size_of(type);
  return static_cast<Word>(value << spare) >> spare;
}

// What an out-of-range float becomes is the processor's choice, as it is in eager.
[[gnu::noinline, gnu::no_sanitize("float-cast-overflow")]] Word truncate(double value, DType to) {
  if (to == DType::I64 || to == DType::U8) return wrap(static_cast<int64_t>(value), to);
  return wrap(static_cast<int32_t>(value), to);
}

template <class T>
T evaluate_float(Op op, T a, T b, T c) {
  switch (op) {
#define X(op, function) \
  case Op::op: return std::function(a);
    LAZULI_MATH_OPS(X)
#undef X
#define X(op, function) \
  case Op::op: return std::function(a, b);
    LAZULI_BINARY_MATH_OPS(X)
#undef X
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Floor: return std::floor(a);
    case Op::Ceil: return std::ceil(a);
    case Op::Trunc: return std::trunc(a);
    case Op::Round: return std::nearbyint(a);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Rem: return std::fmod(a, b);
    case Op::Min: return std::isnan(b) || b < a ? b : a;
    case Op::Max: return std::isnan(b) || a < b ? b : a;
    case Op::Fma: return std::fma(a, b, c);
    default: internal_error(name(op), " is not defined on floats");
  }
}

uint64_t evaluate_integer(Op op, DType type, int64_t a, int64_t b, int64_t c) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  const bool shifts_out = y >= static_cast<uint64_t>(size_of(type)) * 8;
  switch (op) {
    case Op::Neg: return -x;
    case Op::Abs: return a < 0 ? -x : x;
    case Op::Not: return ~x;
    case Op::Add: return type == DType::Bool ? x | y : x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::Div: return b == 0 || b == -1 ? x * y : a / b;
    case Op::Rem: return b == 0 || b == -1 ? 0 : a % b;
    case Op::Min: return std::min(a, b);
    case Op::Max: return std::max(a, b);
    case Op::And: return x & y;
    case Op::Or: return x | y;
    case Op::Xor: return x ^ y;
    case Op::Shl: return shifts_out ? 0 : x << y;
    case Op::Shr: return a >> (shifts_out ? 63 : y);
    case Op::Fma: return type == DType::Bool ? (x & y) | c : x * y + c;
    default: internal_error(name(op), " is not defined on integers");
  }
}

template <class T>
bool compare(Op op, T a, T b) {
  if (op == Op::Eq || op == Op::Ne) return (a == b) == (op == Op::Eq);
  return op == Op::Lt ? a < b : a <= b;
}

}  // namespace

Word convert(Word value, DType from, DType to) {
  if (to == DType::Bool) {
    return static_cast<Word>(is_float(from) ? to_double(value) != 0 : value != 0);
  }
  if (!is_float(to)) return is_float(from) ? truncate(to_double(value), to) : wrap(value, to);
  if (to == DType::F64) return is_float(from) ? value : to_word(static_cast<double>(value));
  const float single =
      is_float(from) ? static_cast<float>(to_double(value)) : static_cast<float>(value);
  return to_word(to == DType::F32 ? single : half_value(half_bits(single, to), to));
}

Word evaluate(Op op, DType result_type, DType operand_type, std::span<const Word> operands) {
  const Word a = operands[0];
  const Word b = operands.size() > 1 ? operands[1] : 0;
  const Word c = operands.size() > 2 ? operands[2] : 0;
  if (op == Op::Select) return a != 0 ? b : c;
  if (op == Op::Convert) return convert(a, operand_type, result_type);
  if (op == Op::Reinterpret) {
    int64_t bytes = 0;
    store(&bytes, operand_type, a);
    return load(&bytes, result_type);
  }
  if (is_comparison(op)) {
    return static_cast<Word>(is_float(operand_type) ? compare(op, to_double(a), to_double(b))
                                                    : compare(op, a, b));
  }
  if (!is_float(result_type)) return wrap(evaluate_integer(op, result_type, a, b, c), result_type);
  if (result_type == DType::F64) {
    return to_word(evaluate_float(op, to_double(a), to_double(b), to_double(c)));
  }
  const auto single = [](Word word) { return static_cast<float>(to_double(word)); };
  return to_word(evaluate_float(op, single(a), single(b), single(c)));
}

Word identity(Op combine, DType type) {
  if (combine == Op::Add || combine == Op::Mul) {
    return convert(combine == Op::Mul ? 1 : 0, DType::I64, type);
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (is_float(type)) return to_word(combine == Op::Min ? kInfinity : -kInfinity);
  if (is_unsigned(type)) return combine == Op::Min ? wrap(~uint64_t{0}, type) : 0;
  const uint64_t lowest = uint64_t{1} << (8 * size_of(type) - 1);
  return wrap(combine == Op::Min ? lowest - 1 : lowest, type);
}

Word load(const void* address, DType type) {
  uint64_t bits = 0;
  std::memcpy(&bits, address, size_of(type));
  if (is_half(type)) return to_word(half_value(bits, type));
  if (type == DType::F32) return to_word(std::bit_cast<float>(static_cast<uint32_t>(bits)));
  return type == DType::Bool ? static_cast<Word>(bits != 0) : wrap(bits, type);
}

void store(void* address, DType type, Word value) {
  if (is_half(type)) value = half_bits(to_double(value), type);
  if (type == DType::F32) value = std::bit_cast<uint32_t>(static_cast<float>(to_double(value)));
  std::memcpy(address, &value, size_of(type));
}

}  // namespace lazuli::ir
