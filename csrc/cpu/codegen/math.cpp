// Single-precision functions that models spend time in are emitted inline; the rest call a
// library. scripts/fit_polynomials.py makes the coefficients.
#include <limits>
#include <numbers>

#include "cpu/codegen/emitter.h"

namespace lazuli::cpu {
namespace {

using llvm::Value;
namespace intrinsic = llvm::Intrinsic;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
// ln 2 in two parts; a multiple of the first by an exponent is exact.
constexpr double kLn2High = 0.693145751953125;
constexpr double kLn2Low = std::numbers::ln2 - kLn2High;
constexpr double kLog10Of2High = 0x1.344p-2;
constexpr double kLog10Of2Low = std::numbers::ln2 * std::numbers::log10e - kLog10Of2High;

// Adding this rounds to an integer, and leaves it in the low bits.
constexpr double kRounder = 0x1.8p23;
constexpr int kBias = 127;

class Single {
 public:
  Single(Emitter& e, int lanes)
      : e(e), float_(e.type_of(DType::F32, lanes)), int_(e.type_of(DType::I32, lanes)) {}

  Value* exp(Value* x) {
    // Lanes that round to 0 are set aside: some processors are slow to produce an underflow.
    Value* vanishes = less(x, -104);
    Value* inside = select(vanishes, number(0), at_most(x, 89));
    // Two factors, since the power of two alone may be out of range where the result is not.
    auto [excess, exponent] = exp_parts(inside, 2 * kBias);
    Value* half = e.CreateLShr(exponent, 1);
    Value* first = power_of_two(half);
    Value* second = select(vanishes, number(0), power_of_two(e.CreateSub(exponent, half)));
    return mul(fma(excess, first, first), second);
  }

  Value* expm1(Value* x) {
    Value* small = copysign(expm1_near_zero(x), x);
    return select(less(abs(x), 0.35), small, e.CreateFSub(exp(x), number(1)));
  }

  Value* log(Value* x, Op op = Op::Log) {
    Value* denormal = less(x, std::numeric_limits<float>::min());
    Value* bits = e.CreateBitCast(select(denormal, mul(x, number(0x1p24)), x), int_);
    // x = m * 2^k with m between sqrt(1/2) and sqrt(2).
    Value* k = e.CreateAShr(e.CreateSub(bits, integer(0x3F3504F3)), 23);
    Value* m = e.CreateBitCast(e.CreateSub(bits, e.CreateShl(k, 23)), float_);
    Value* power = e.CreateSIToFP(select(denormal, e.CreateSub(k, integer(24)), k), float_);
    // log m = 2 atanh(s) = f - s f + s^3 P(s^2), where f = m - 1 is exact.
    Value* f = e.CreateFSub(m, number(1));
    Value* s = e.CreateFDiv(f, e.CreateFAdd(m, number(1)));
    Value* s2 = mul(s, s);
    Value* series = polynomial(s2, {0.666666853, 0.399887024, 0.295830703});
    Value* log_m = fma(s, fma(s2, series, e.CreateFNeg(f)), f);
    Value* result = nullptr;
    if (op == Op::Log2) {
      result = fma(log_m, number(std::numbers::log2e), power);
    } else if (op == Op::Log10) {
      Value* rest = fma(log_m, number(std::numbers::log10e), mul(power, number(kLog10Of2Low)));
      result = fma(power, number(kLog10Of2High), rest);
    } else {
      result = fma(power, number(kLn2High), fma(power, number(kLn2Low), log_m));
    }
    result = select(less(x, kInfinity), result, x);
    result = select(less(x, 0), number(std::numeric_limits<double>::quiet_NaN()), result);
    return select(e.CreateFCmpOEQ(x, number(0)), number(-kInfinity), result);
  }

  Value* log1p(Value* x) {
    Value* sum = e.CreateFAdd(x, number(1));
    Value* lost = e.CreateFDiv(e.CreateFSub(x, e.CreateFSub(sum, number(1))), sum);
    Value* result = e.CreateFAdd(log(sum), select(e.CreateFCmpORD(lost, lost), lost, number(0)));
    return select(e.CreateFCmpOEQ(sum, number(1)), x, result);
  }

  // g / (g + 2), where g = e^2x - 1. Near 0, the power of two is 1 and nothing cancels.
  Value* tanh(Value* x) {
    Value* size = at_most(abs(x), 10);
    auto [excess, exponent] = exp_parts(e.CreateFAdd(size, size), kBias);
    Value* power = power_of_two(exponent);
    const auto plus = [&](double term) {
      return fma(excess, power, e.CreateFAdd(power, number(term)));
    };
    return copysign(e.CreateFDiv(plus(-1), plus(1)), x);
  }

  // 1 - 2^t, where t = log2 erfc is split as n + r. Near 0, n is 0 and nothing cancels.
  Value* erf(Value* x) {
    Value* size = at_most(abs(x), 4);
    Value* slope =
        polynomial(size, {-1.62790709, -0.918443463, -0.14832984, 0.0278753438, -0.000296785345,
                          -0.0018058888, 0.000549667797, -5.87291324e-05});
    Value* shifted = fma(slope, size, number(kRounder + kBias));
    Value* r = fma(slope, size, e.CreateFSub(number(kRounder + kBias), shifted));
    Value* scale = power_of_two(e.CreateBitCast(shifted, int_));
    Value* series = polynomial(r, {-0.693147188, -0.240226497, -0.0555035725, -0.00961824934,
                                   -0.00133908319, -0.000153989407});
    return copysign(fma(mul(scale, r), series, e.CreateFSub(number(1), scale)), x);
  }

  Value* sin_or_cos(Op op, Value* x) {
    return emit_unless_any(e, e.CreateFCmpOGT(abs(x), number(0x1p28)), op, DType::F32, {x},
                           [&] { return reduced_sine(x, op == Op::Cos); });
  }

  // In double precision no square overflows or underflows. An infinity wins over a NaN.
  Value* hypot(Value* x, Value* y) {
    const auto square = [&](Value* side) {
      side = e.CreateFPExt(side, float_->getWithNewType(e.getDoubleTy()));
      return mul(side, side);
    };
    const auto is_infinite = [&](Value* side) {
      return e.CreateFCmpOEQ(abs(side), number(kInfinity));
    };
    Value* root = e.CreateUnaryIntrinsic(intrinsic::sqrt, e.CreateFAdd(square(x), square(y)));
    return select(e.CreateOr(is_infinite(x), is_infinite(y)), number(kInfinity),
                  e.CreateFPTrunc(root, float_));
  }

 private:
  Value* number(double value) { return llvm::ConstantFP::get(float_, value); }
  Value* integer(int value) { return llvm::ConstantInt::getSigned(int_, value); }
  Value* mul(Value* a, Value* b) { return e.CreateFMul(a, b); }
  Value* less(Value* x, double bound) { return e.CreateFCmpOLT(x, number(bound)); }
  Value* select(Value* condition, Value* a, Value* b) { return e.CreateSelect(condition, a, b); }
  Value* abs(Value* x) { return e.CreateUnaryIntrinsic(intrinsic::fabs, x); }
  Value* copysign(Value* x, Value* sign) { return e.CreateCopySign(x, sign); }
  Value* fma(Value* a, Value* b, Value* c) {
    return e.CreateIntrinsic(a->getType(), intrinsic::fmuladd, {a, b, c});
  }
  // Keeps NaN.
  Value* at_most(Value* x, double bound) {
    return select(e.CreateFCmpOLT(number(bound), x), number(bound), x);
  }
  // Of a biased exponent in the low bits.
  Value* power_of_two(Value* exponent) {
    return e.CreateBitCast(e.CreateShl(exponent, 23), float_);
  }

  Value* polynomial(Value* x, std::initializer_list<double> coefficients) {
    Value* sum = nullptr;
    for (const double c : llvm::reverse(coefficients)) {
      sum = sum == nullptr ? number(c) : fma(sum, x, number(c));
    }
    return sum;
  }

  Value* expm1_near_zero(Value* r) {
    Value* series = polynomial(
        r, {0.500000001, 0.166666665, 0.0416664575, 0.00833336181, 0.00139344865, 0.000198581274});
    return fma(mul(r, r), series, r);
  }

  // e^x as what its mantissa exceeds 1 by, and a word whose low bits are a power of two plus
  // `bias`. The polynomial is in two halves, since kernels wait for its latency more than for its
  // work.
  std::pair<Value*, Value*> exp_parts(Value* x, int bias) {
    Value* shifted = fma(x, number(std::numbers::log2e), number(kRounder + bias));
    Value* n = e.CreateFSub(shifted, number(kRounder + bias));
    Value* r = fma(n, number(-kLn2Low), fma(n, number(-kLn2High), x));
    Value* r2 = mul(r, r);
    Value* high = fma(r2, number(0.00139050412), polynomial(r, {0.0416669523, 0.00836956663}));
    Value* series = fma(r2, high, polynomial(r, {0.499999983, 0.166665132}));
    return {fma(r2, series, r), e.CreateBitCast(shifted, int_)};
  }

  Value* reduced_sine(Value* x, bool quarter_turn_ahead) {
    // Whole quarter turns are removed in double precision, where few bits cancel.
    llvm::Type* wide = float_->getWithNewType(e.getDoubleTy());
    const auto precise = [&](double value) { return llvm::ConstantFP::get(wide, value); };
    Value* angle = e.CreateFPExt(x, wide);
    Value* turns =
        e.CreateUnaryIntrinsic(intrinsic::roundeven, mul(angle, precise(2 * std::numbers::inv_pi)));
    for (const double part : {0x1.921fb4p+0, 0x1.4442dp-24, 0x1.8469898cc517p-48}) {
      angle = fma(turns, precise(-part), angle);
    }
    Value* r = e.CreateFPTrunc(angle, float_);
    Value* r2 = mul(r, r);
    Value* odd = polynomial(r2, {-0.166666667, 0.00833333182, -0.000198400556, 2.72459634e-06});
    Value* cosine = polynomial(r2, {1, -0.5, 0.0416666498, -0.00138875485, 2.44587794e-05});
    Value* quadrant = e.CreateAdd(e.CreateFreeze(e.CreateFPToSI(turns, int_)),
                                  integer(quarter_turn_ahead ? 1 : 0));
    const auto bit = [&](int mask) { return e.CreateIsNotNull(e.CreateAnd(quadrant, mask)); };
    Value* result = select(bit(1), cosine, fma(mul(r2, odd), r, r));
    result = select(bit(2), e.CreateFNeg(result), result);
    return quarter_turn_ahead ? result : select(e.CreateFCmpOEQ(x, number(0)), x, result);
  }

  Emitter& e;
  llvm::Type* float_;
  llvm::Type* int_;
};

// While the quotient is a whole number of the type, one fused multiply-add gives the exact rest.
Value* exact_remainder(Emitter& e, DType dtype, Value* a, Value* b) {
  const auto number = [&](double value) { return llvm::ConstantFP::get(a->getType(), value); };
  Value* size = e.CreateUnaryIntrinsic(intrinsic::fabs, a);
  Value* unit = e.CreateUnaryIntrinsic(intrinsic::fabs, b);
  Value* times = e.CreateUnaryIntrinsic(intrinsic::trunc, e.CreateFDiv(size, unit));
  Value* too_many = e.CreateFCmpOGE(times, number(dtype == DType::F32 ? 0x1p23 : 0x1p52));
  return emit_unless_any(e, too_many, Op::Rem, dtype, {a, b}, [&] {
    Value* rest =
        e.CreateIntrinsic(a->getType(), intrinsic::fma, {e.CreateFNeg(times), unit, size});
    // The division may have rounded up to the next whole number.
    rest = e.CreateSelect(e.CreateFCmpOLT(rest, number(0)), e.CreateFAdd(rest, unit), rest);
    return e.CreateSelect(e.CreateFCmpOLT(size, unit), a, e.CreateCopySign(rest, a));
  });
}

}  // namespace

Value* emit_math(Emitter& e, Op op, DType dtype, const Emitter::Values& operands) {
  Value* x = operands[0];
  if (op == Op::Rem) return exact_remainder(e, dtype, x, operands[1]);
  if (dtype == DType::F32) {
    Single single(e, Emitter::lanes_of(x));
    switch (op) {
      case Op::Exp: return single.exp(x);
      case Op::Expm1: return single.expm1(x);
      case Op::Log:
      case Op::Log2:
      case Op::Log10: return single.log(x, op);
      case Op::Log1p: return single.log1p(x);
      case Op::Tanh: return single.tanh(x);
      case Op::Erf: return single.erf(x);
      case Op::Sin:
      case Op::Cos: return single.sin_or_cos(op, x);
      case Op::Hypot: return single.hypot(x, operands[1]);
      default: break;
    }
  }
  return emit_library_call(e, op, dtype, operands);
}

}  // namespace lazuli::cpu
