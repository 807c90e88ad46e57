// The instructions with which each processor adds products of small integers.
#pragma once

#include "cpu/codegen/emitter.h"

namespace lazuli::cpu {

// For x86: adds to each lane the two products of its 16-bit halves.
llvm::Value* add_pairs_of_integers(Emitter& e, llvm::Value* a, llvm::Value* b, llvm::Value* sums);

// Each lane takes the four products of a word at a step.
class ByteProducts {
 public:
  using Value = Emitter::Value;
  using Values = Emitter::Values;

  ByteProducts(Emitter& e, const MicroKernel& kernel);

  // Whether a step needs few registers of its own.
  [[nodiscard]] bool is_lean() const { return form_ <= Halves; }
  // Whether sums are two halves of 16 bits, which hold no more than a block.
  [[nodiscard]] bool has_halves() const { return form_ == Halves; }
  // By how much each byte of that operand counts as more than it is.
  [[nodiscard]] int left_bias() const;
  [[nodiscard]] int right_bias() const;

  // These do what an operand needs once, whatever it meets.
  Values left(Value* words);
  Values right(Value* words);

  // `sums` may be null, for none so far.
  Value* add(Value* sums, const Values& a, const Values& b);
  // As 32 bits, times the 16-bit integer that each of `multipliers` holds twice, if given.
  Value* widened(Value* sums, Value* multipliers = nullptr);

 private:
  enum Form : uint8_t {
    Vnni,
    NeonDot,
    Halves,  // Unsigned by signed bytes, in pairs.
    // The same with no bound, once the signs have moved to a left operand that is never -128.
    SignedPairs,
    Widened,  // Even and odd bytes as 16-bit integers.
    Portable,
  };

  [[nodiscard]] Form choose(const MicroKernel& kernel) const;
  Value* as_bytes(Value* x) { return e.CreateBitCast(x, bytes_); }
  Value* as_halves(Value* x) { return e.CreateBitCast(x, halves_); }
  [[nodiscard]] bool widens_bytes() const { return form_ >= Widened; }
  Value* by_pairs(Value* unsigned_bytes, Value* signed_bytes);
  Value* flipped(Value* words);
  Values even_and_odd(Value* words, bool is_signed);
  // The sums of neighbouring products of 16-bit integers.
  Value* wide(Value* a, Value* b);

  Emitter& e;
  const int lanes_;
  llvm::Type* const words_;
  llvm::Type* const halves_;
  llvm::Type* const bytes_;
  const ir::Coding coding_;
  const Form form_;
};

}  // namespace lazuli::cpu
