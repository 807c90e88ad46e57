#include "cpu/codegen/byte_products.h"

#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include "base/text.h"

namespace lazuli::cpu {

namespace intrinsic = llvm::Intrinsic;
using ir::Coding;
using llvm::Value;
using Values = Emitter::Values;

namespace {

bool has(const Target& target, const char* feature) {
  return ("," + target.features + ",").find(str(",+", feature, ",")) != std::string::npos;
}

bool has_vnni(const Target& target) {
  return has(target, target.lanes() == 16 ? "avx512vnni" : "avxvnni");
}

Value* sums_of_pairs(Emitter& e, Value* a, Value* b) {
  return e.CreateIntrinsic(
      e.target.lanes() == 16 ? intrinsic::x86_avx512_pmaddw_d_512 : intrinsic::x86_avx2_pmadd_wd,
      {a, b});
}

}  // namespace

Value* add_pairs_of_integers(Emitter& e, Value* a, Value* b, Value* sums) {
  llvm::Type* halves = e.type_of(DType::I16, 2 * e.target.lanes());
  a = e.CreateBitCast(a, halves);
  b = e.CreateBitCast(b, halves);
  if (!has_vnni(e.target)) return e.CreateAdd(sums, sums_of_pairs(e, a, b));
  const intrinsic::ID id = e.target.lanes() == 16 ? intrinsic::x86_avx512_vpdpwssd_512
                                                  : intrinsic::x86_avx512_vpdpwssd_256;
  // Releases of LLVM differ in the type that it takes them as.
  llvm::Type* taken = intrinsic::getType(e.getContext(), id)->getParamType(1);
  return e.CreateIntrinsic(id, {sums, e.CreateBitCast(a, taken), e.CreateBitCast(b, taken)});
}

ByteProducts::ByteProducts(Emitter& e, const MicroKernel& kernel)
    : e(e),
      lanes_(e.target.lanes()),
      words_(e.type_of(DType::I32, lanes_)),
      halves_(e.type_of(DType::I16, 2 * lanes_)),
      bytes_(e.type_of(DType::I8, 4 * lanes_)),
      coding_(kernel.coding),
      form_(choose(kernel)) {}

ByteProducts::Form ByteProducts::choose(const MicroKernel& kernel) const {
  if (lanes_ == 4) return has(e.target, "dotprod") ? NeonDot : Portable;
  if (has_vnni(e.target)) return Vnni;
  if (kernel.coding == Coding::ByteGroups && !kernel.has_multipliers)
    return lanes_ == 8 ? SignedPairs : Widened;
  return kernel.block_words > 0 ? Halves : Widened;
}

// NEON wants two signed operands, and x86 one of each kind.
int ByteProducts::left_bias() const {
  return form_ == NeonDot && coding_ == Coding::UnsignedBytes ? -128 : 0;
}

int ByteProducts::right_bias() const {
  const bool both_signed = coding_ == Coding::Bytes || coding_ == Coding::ByteGroups;
  return both_signed && (form_ == Vnni || form_ == Halves) ? 128 : 0;
}

Value* ByteProducts::flipped(Value* words) {
  return e.CreateXor(words, llvm::ConstantInt::get(words_, 0x80808080));
}

Values ByteProducts::even_and_odd(Value* words, bool is_signed) {
  Value* pairs = as_halves(words);
  if (!is_signed) return {e.CreateAnd(pairs, 0xFF), e.CreateLShr(pairs, 8)};
  return {e.CreateAShr(e.CreateShl(pairs, 8), 8), e.CreateAShr(pairs, 8)};
}

Values ByteProducts::left(Value* words) {
  if (widens_bytes()) return even_and_odd(words, coding_ != Coding::UnsignedBytes);
  return {left_bias() != 0 ? flipped(words) : words};
}

Values ByteProducts::right(Value* words) {
  if (widens_bytes()) return even_and_odd(words, true);
  if (form_ == SignedPairs)
    return {e.CreateBinaryIntrinsic(intrinsic::abs, as_bytes(words), e.getFalse()), words};
  return {right_bias() != 0 ? flipped(words) : words};
}

Value* ByteProducts::add(Value* sums, const Values& a, const Values& b) {
  const bool left_is_unsigned = coding_ == Coding::UnsignedBytes;
  Value* unsigned_bytes = as_bytes(left_is_unsigned ? a[0] : b[0]);
  Value* signed_bytes = as_bytes(left_is_unsigned ? b[0] : a[0]);
  Value* so_far = sums != nullptr ? sums : llvm::Constant::getNullValue(words_);
  switch (form_) {
    case Vnni:
      return e.CreateIntrinsic(
          lanes_ == 16 ? intrinsic::x86_avx512_vpdpbusd_512 : intrinsic::x86_avx512_vpdpbusd_256,
          {so_far, unsigned_bytes, signed_bytes});
    case NeonDot:
      return e.CreateIntrinsic(intrinsic::aarch64_neon_sdot, {words_, bytes_},
                               {so_far, unsigned_bytes, signed_bytes});
    case Halves:
      return e.CreateBitCast(e.CreateAdd(as_halves(so_far), by_pairs(unsigned_bytes, signed_bytes)),
                             words_);
    case SignedPairs: {
      Value* moved = e.CreateIntrinsic(intrinsic::x86_avx2_psign_b, {signed_bytes, as_bytes(b[1])});
      return e.CreateAdd(so_far,
                         wide(by_pairs(unsigned_bytes, moved), llvm::ConstantInt::get(halves_, 1)));
    }
    default: return e.CreateAdd(so_far, e.CreateAdd(wide(a[0], b[0]), wide(a[1], b[1])));
  }
}

Value* ByteProducts::widened(Value* sums, Value* multipliers) {
  if (has_halves()) {
    return wide(as_halves(sums), multipliers != nullptr ? as_halves(multipliers)
                                                        : llvm::ConstantInt::get(halves_, 1));
  }
  return multipliers != nullptr ? e.CreateMul(sums, e.CreateLShr(multipliers, 16)) : sums;
}

Value* ByteProducts::by_pairs(Value* unsigned_bytes, Value* signed_bytes) {
  return e.CreateIntrinsic(
      lanes_ == 16 ? intrinsic::x86_avx512_pmaddubs_w_512 : intrinsic::x86_avx2_pmadd_ub_sw,
      {unsigned_bytes, signed_bytes});
}

Value* ByteProducts::wide(Value* a, Value* b) {
  if (form_ != Portable) return sums_of_pairs(e, a, b);
  // A product of two bytes fits in 16 bits.
  Value* both = e.CreateBitCast(e.CreateMul(a, b), words_);
  return e.CreateAdd(e.CreateAShr(e.CreateShl(both, 16), 16), e.CreateAShr(both, 16));
}

}  // namespace lazuli::cpu
