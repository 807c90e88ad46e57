#pragma once

#include <bit>
#include <span>

#include "ir/dtype.h"
#include "ir/op.h"

// What the scalar primitives mean. The interpreter and constant folding both use this.
namespace lazuli::ir {

// One element of any type: an integer as itself, a float as the bits of an equal double.
using Word = int64_t;

constexpr Word to_word(double value) { return std::bit_cast<Word>(value); }
constexpr double to_double(Word word) { return std::bit_cast<double>(word); }

Word convert(Word value, DType from, DType to);
// `operand_type` is that of the last operand.
Word evaluate(Op op, DType result_type, DType operand_type, std::span<const Word> operands);
// The value that leaves others unchanged when combined with them by Add, Mul, Min or Max.
Word identity(Op combine, DType type);

Word load(const void* address, DType type);
void store(void* address, DType type, Word value);

}  // namespace lazuli::ir
