// The scalar primitives other than the C library's functions.
#include "base/error.h"
#include "cpu/codegen/emitter.h"

namespace lazuli::cpu {
namespace {

using llvm::ConstantInt;
using llvm::Value;
namespace intrinsic = llvm::Intrinsic;

// For x86 without F16C, LLVM would call functions that only libgcc 12 and later have.
bool converts_fp16(const Emitter& e) {
  return e.target.features.find("+f16c") != std::string::npos ||
         e.target.features.find("+neon") != std::string::npos;
}

// fp32 has 13 more bits of fraction than fp16, and the bias of its exponent is greater by 112.
constexpr uint64_t kMoreFraction = 13;
constexpr uint64_t kMoreBias = 112 << 23;

Value* widen_fp16_by_hand(Emitter& e, Value* bits, llvm::Type* single) {
  Value* word = e.CreateZExt(bits, single->getWithNewType(e.getInt32Ty()));
  const auto number = [&](uint64_t value) { return ConstantInt::get(word->getType(), value); };
  Value* magnitude = e.CreateAnd(word, 0x7FFF);
  // Infinities and NaNs have the greatest exponent, which takes the difference twice.
  Value* bias = e.CreateSelect(e.CreateICmpSLT(magnitude, number(0x7C00)), number(kMoreBias),
                               number(2 * kMoreBias));
  Value* normal = e.CreateAdd(e.CreateShl(magnitude, kMoreFraction), bias);
  Value* denormal =
      e.CreateFMul(e.CreateSIToFP(magnitude, single), llvm::ConstantFP::get(single, 0x1p-24));
  Value* wide = e.CreateSelect(e.CreateICmpSLT(magnitude, number(0x400)),
                               e.CreateBitCast(denormal, word->getType()), normal);
  return e.CreateBitCast(e.CreateOr(wide, e.CreateShl(e.CreateAnd(word, 0x8000), 16)), single);
}

Value* narrow_to_fp16_by_hand(Emitter& e, Value* single, llvm::Type* result) {
  Value* word = e.CreateBitCast(single, result->getWithNewType(e.getInt32Ty()));
  const auto number = [&](uint64_t value) { return ConstantInt::get(word->getType(), value); };
  Value* magnitude = e.CreateAnd(word, 0x7FFFFFFF);
  Value* to_even = e.CreateAdd(e.CreateAnd(e.CreateLShr(word, kMoreFraction), 1), number(0xFFF));
  Value* rounded = e.CreateAdd(e.CreateSub(magnitude, number(kMoreBias)), to_even);
  Value* normal = e.smaller(e.CreateLShr(rounded, kMoreFraction), number(0x7C00));
  // The last place of 0.5 is that of fp16's denormals, so the sum does their rounding.
  Value* sum = e.CreateFAdd(e.CreateBitCast(magnitude, single->getType()),
                            llvm::ConstantFP::get(single->getType(), 0.5));
  Value* denormal = e.CreateAnd(e.CreateBitCast(sum, word->getType()), 0x7FF);
  Value* narrow =
      e.CreateSelect(e.CreateICmpSLT(magnitude, number(kMoreBias + (1 << 23))), denormal, normal);
  narrow = e.CreateSelect(e.CreateFCmpUNO(single, single), number(0x7E00), narrow);
  return e.CreateTrunc(e.CreateOr(narrow, e.CreateAnd(e.CreateLShr(word, 16), 0x8000)), result);
}

Value* widen_half(Emitter& e, Value* bits, DType half) {
  const int lanes = Emitter::lanes_of(bits);
  llvm::Type* single = e.type_of(DType::F32, lanes);
  if (half == DType::BF16) {
    return e.CreateBitCast(e.CreateShl(e.CreateZExt(bits, e.type_of(DType::I32, lanes)), 16),
                           single);
  }
  if (!converts_fp16(e)) return widen_fp16_by_hand(e, bits, single);
  return e.CreateFPExt(e.CreateBitCast(bits, single->getWithNewType(e.getHalfTy())), single);
}

Value* narrow_to_half(Emitter& e, Value* single, DType half) {
  const int lanes = Emitter::lanes_of(single);
  llvm::Type* result = e.type_of(half, lanes);
  if (half == DType::F16) {
    if (!converts_fp16(e)) return narrow_to_fp16_by_hand(e, single, result);
    return e.CreateBitCast(e.CreateFPTrunc(single, result->getWithNewType(e.getHalfTy())), result);
  }
  // Rounds to even by hand: the processor's own instruction flushes denormals.
  Value* bits = e.CreateBitCast(single, e.type_of(DType::I32, lanes));
  const auto number = [&](uint64_t value) { return ConstantInt::get(bits->getType(), value); };
  Value* bias = e.CreateAdd(e.CreateAnd(e.CreateLShr(bits, 16), 1), number(0x7FFF));
  Value* rounded = e.CreateLShr(e.CreateAdd(bits, bias), 16);
  return e.CreateTrunc(e.CreateSelect(e.CreateFCmpUNO(single, single), number(0x7FC0), rounded),
                       result);
}

Value* emit_float(Emitter& e, Op op, const Emitter::Values& x) {
  const auto call = [&](intrinsic::ID id) { return e.CreateIntrinsic(x[0]->getType(), id, x); };
  // The first choice is one instruction and keeps a NaN in x[0]; the second keeps one in x[1].
  const auto extreme = [&](Value* takes_second) {
    return e.CreateSelect(e.CreateFCmpUNO(x[1], x[1]), x[1],
                          e.CreateSelect(takes_second, x[1], x[0]));
  };
  switch (op) {
    case Op::Neg: return e.CreateFNeg(x[0]);
    case Op::Abs: return call(intrinsic::fabs);
    case Op::Sqrt: return call(intrinsic::sqrt);
    case Op::Floor: return call(intrinsic::floor);
    case Op::Ceil: return call(intrinsic::ceil);
    case Op::Trunc: return call(intrinsic::trunc);
    case Op::Round: return call(intrinsic::roundeven);
    case Op::Fma: return call(intrinsic::fmuladd);
    case Op::Add: return e.CreateFAdd(x[0], x[1]);
    case Op::Sub: return e.CreateFSub(x[0], x[1]);
    case Op::Mul: return e.CreateFMul(x[0], x[1]);
    case Op::Div: return e.CreateFDiv(x[0], x[1]);
    case Op::Min: return extreme(e.CreateFCmpOLT(x[1], x[0]));
    case Op::Max: return extreme(e.CreateFCmpOGT(x[1], x[0]));
    case Op::Eq: return e.CreateFCmpOEQ(x[0], x[1]);
    case Op::Ne: return e.CreateFCmpUNE(x[0], x[1]);
    case Op::Lt: return e.CreateFCmpOLT(x[0], x[1]);
    case Op::Le: return e.CreateFCmpOLE(x[0], x[1]);
    default: internal_error(name(op), " is not defined on floats");
  }
}

// The processor traps on a divisor of 0, and on the lowest number over -1.
Value* emit_division(Emitter& e, Op op, bool is_signed, Value* a, Value* b) {
  Value* special = e.CreateIsNull(b);
  if (is_signed) {
    special = e.CreateOr(special, e.CreateICmpEQ(b, llvm::Constant::getAllOnesValue(b->getType())));
  }
  Value* divisor = e.CreateSelect(special, ConstantInt::get(b->getType(), 1), b);
  if (op == Op::Rem) return is_signed ? e.CreateSRem(a, divisor) : e.CreateURem(a, divisor);
  return e.CreateSelect(special, e.CreateMul(a, b),
                        is_signed ? e.CreateSDiv(a, divisor) : e.CreateUDiv(a, divisor));
}

Value* emit_shift(Emitter& e, Op op, bool is_signed, Value* a, Value* b) {
  Value* most = ConstantInt::get(b->getType(), b->getType()->getScalarSizeInBits() - 1);
  Value* count = e.CreateBinaryIntrinsic(intrinsic::umin, b, most);
  if (op == Op::Shr && is_signed) return e.CreateAShr(a, count);
  return e.CreateSelect(e.CreateICmpUGT(b, most), llvm::Constant::getNullValue(a->getType()),
                        op == Op::Shl ? e.CreateShl(a, count) : e.CreateLShr(a, count));
}

Value* emit_integer(Emitter& e, Op op, DType dtype, const Emitter::Values& x) {
  const bool is_signed = !is_unsigned(dtype);
  if (dtype == DType::Bool && (op == Op::Add || op == Op::Max)) op = Op::Or;
  if (dtype == DType::Bool && (op == Op::Mul || op == Op::Min)) op = Op::And;
  const auto call = [&](intrinsic::ID id) { return e.CreateBinaryIntrinsic(id, x[0], x[1]); };
  switch (op) {
    case Op::Neg: return e.CreateNeg(x[0]);
    case Op::Abs:
      return is_signed ? e.CreateBinaryIntrinsic(intrinsic::abs, x[0], e.getFalse()) : x[0];
    case Op::Not: return e.CreateNot(x[0]);
    case Op::Add: return e.CreateAdd(x[0], x[1]);
    case Op::Sub: return e.CreateSub(x[0], x[1]);
    case Op::Mul: return e.CreateMul(x[0], x[1]);
    case Op::Fma:
      return emit_integer(e, Op::Add, dtype, {emit_integer(e, Op::Mul, dtype, x), x[2]});
    case Op::Div:
    case Op::Rem: return emit_division(e, op, is_signed, x[0], x[1]);
    case Op::Min: return call(is_signed ? intrinsic::smin : intrinsic::umin);
    case Op::Max: return call(is_signed ? intrinsic::smax : intrinsic::umax);
    case Op::And: return e.CreateAnd(x[0], x[1]);
    case Op::Or: return e.CreateOr(x[0], x[1]);
    case Op::Xor: return e.CreateXor(x[0], x[1]);
    case Op::Shl:
    case Op::Shr: return emit_shift(e, op, is_signed, x[0], x[1]);
    case Op::Eq: return e.CreateICmpEQ(x[0], x[1]);
    case Op::Ne: return e.CreateICmpNE(x[0], x[1]);
    case Op::Lt: return is_signed ? e.CreateICmpSLT(x[0], x[1]) : e.CreateICmpULT(x[0], x[1]);
    case Op::Le: return is_signed ? e.CreateICmpSLE(x[0], x[1]) : e.CreateICmpULE(x[0], x[1]);
    default: internal_error(name(op), " is not defined on integers");
  }
}

}  // namespace

Value* emit_convert(Emitter& e, Value* value, DType from, DType to) {
  if (from == to) return value;
  if (is_half(from)) return emit_convert(e, widen_half(e, value, from), DType::F32, to);
  if (is_half(to)) return narrow_to_half(e, emit_convert(e, value, from, DType::F32), to);
  const int lanes = Emitter::lanes_of(value);
  llvm::Type* type = e.type_of(to, lanes);
  if (to == DType::Bool) {
    Value* zero = llvm::Constant::getNullValue(value->getType());
    return is_float(from) ? e.CreateFCmpUNE(value, zero) : e.CreateICmpNE(value, zero);
  }
  if (is_float(from)) {
    if (is_float(to)) return e.CreateFPCast(value, type);
    const DType through = to == DType::I64 || to == DType::U8 ? DType::I64 : DType::I32;
    return e.CreateTrunc(e.CreateFreeze(e.CreateFPToSI(value, e.type_of(through, lanes))), type);
  }
  if (!is_float(to)) return e.CreateIntCast(value, type, !is_unsigned(from));
  return is_unsigned(from) ? e.CreateUIToFP(value, type) : e.CreateSIToFP(value, type);
}

Value* emit_scalar(Emitter& e, Op op, DType dtype, DType operand_type, Emitter::Values operands) {
  int lanes = 1;
  for (Value* operand : operands) lanes = std::max(lanes, Emitter::lanes_of(operand));
  for (Value*& operand : operands) operand = e.splat(operand, lanes);
  if (op == Op::Select) return e.CreateSelect(operands[0], operands[1], operands[2]);
  if (op == Op::Convert) return emit_convert(e, operands[0], operand_type, dtype);
  if (op == Op::Reinterpret) return e.CreateBitCast(operands[0], e.type_of(dtype, lanes));
  if (!is_float(operand_type)) return emit_integer(e, op, operand_type, operands);
  return is_math(op) || op == Op::Rem ? emit_math(e, op, dtype, operands)
                                      : emit_float(e, op, operands);
}

Value* emit_across_lanes(Emitter& e, Op combine, DType dtype, Value* vector) {
  if (Emitter::lanes_of(vector) == 1) return vector;
  for (int half = Emitter::lanes_of(vector) / 2; half >= 1; half /= 2) {
    Small<int, 16> low(half);
    Small<int, 16> high(half);
    std::iota(low.begin(), low.end(), 0);
    std::iota(high.begin(), high.end(), half);
    const auto part = [&](const Small<int, 16>& lanes) {
      return half == 1 ? e.CreateExtractElement(vector, lanes[0])
                       : e.CreateShuffleVector(vector, lanes);
    };
    vector = emit_scalar(e, combine, dtype, dtype, {part(low), part(high)});
  }
  return vector;
}

Value* emit_scan_of_lanes(Emitter& e, Op combine, DType dtype, Value* before, Value* vector,
                          bool in_order) {
  const int lanes = Emitter::lanes_of(vector);
  const auto join = [&](Value* a, Value* b) {
    return emit_scalar(e, combine, dtype, dtype, {a, b});
  };
  if (in_order) {
    Value* totals = vector;
    for (int lane = 0; lane < lanes; ++lane) {
      before = join(before, e.CreateExtractElement(vector, lane));
      totals = e.CreateInsertElement(totals, before, lane);
    }
    return totals;
  }
  Value* nothing = e.splat(e.constant(dtype, identity(combine, dtype)), lanes);
  for (int shift = 1; shift < lanes; shift *= 2) {
    Small<int, 16> earlier(lanes);
    std::iota(earlier.begin(), earlier.end(), lanes - shift);
    vector = join(e.CreateShuffleVector(nothing, vector, earlier), vector);
  }
  return join(before, vector);
}

}  // namespace lazuli::cpu
