// How the operands of coded_dot hold small integers in 32-bit words.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

namespace lazuli::ir {

// A word holds four neighbours along the sum, lowest byte first. The first two bytes of some words
// are their first *half*, and the others their second. A processor with no dot product of bytes
// sums each half of a *block* of words in 16 bits, so the codings bound what those can come to.
enum class Coding : uint8_t {
  None,
  Bytes,  // Signed by signed. The sums are exact.
  // Unsigned by signed, and exact too. If the product names a block, then in each half of one the
  // right operand's positive bytes add up to at most 128, and its negative ones to at least -128.
  UnsignedBytes,
  // A row of the right operand has for each group a word with the bf16 scale in its low half and
  // the bf16 offset in its high half, and then codes; a value is scale * code + offset. The left
  // one is laid out as LeftGroup says.
  ByteGroups,    // Codes are signed bytes.
  NibbleGroups,  // Codes are 0 to 15. A word's low nibbles come first, and then its high ones.
};

constexpr bool has_groups(Coding coding) { return coding >= Coding::ByteGroups; }
// The words of the left operand that meet one of the right.
constexpr int64_t left_words_per_word(Coding coding) {
  return coding == Coding::NibbleGroups ? 2 : 1;
}
// The middle of the codes, when they are read as unsigned.
constexpr int64_t middle_code(Coding coding) { return coding == Coding::NibbleGroups ? 8 : 128; }

// A group of the left operand, which `encode` makes of `size` floats. A value is step * multiplier
// * byte. Its words are:
// - the step, and the sum of the values, as fp32; and that sum in steps, as an integer;
// - for each block its multiplier, twice, as 16-bit integers;
// - for each block and half the sum of its bytes times minus the middle code, modulo 2^16;
// - the signed bytes.
// A half that starts from that sum ends within 16 bits, however it wraps on the way, if it is at
// most 32 bytes that meet nibbles, or if the group bounds_sums().
// src/_lazuli/quantization/rounding.py defines the rounding.
struct LeftGroup {
  static constexpr int64_t kStepsWord = 2, kHeaderWords = 3;
  // So whether denormals are flushed changes no byte.
  static constexpr float kLeastStep = 0x1p-120F;
  Coding coding;
  int64_t size;

  // From the words of a group of the right operand.
  static constexpr LeftGroup meeting(Coding coding, int64_t words) {
    return {coding, 4 * (words - 1) * left_words_per_word(coding)};
  }

  // A small group is one block.
  [[nodiscard]] constexpr int64_t block() const {
    if (coding == Coding::NibbleGroups) return size <= 64 ? size : std::gcd(size, 64);
    return size <= 32 ? size : std::gcd(size, 16);
  }
  // Whether the magnitudes of a half's bytes add up to at most 252, and a pair's to at most 125.
  [[nodiscard]] constexpr bool bounds_sums() const {
    return coding == Coding::ByteGroups && blocks() > 1;
  }
  // The units that a block's bound may come to. With sums, a bound is a sixteenth of a half's, and
  // that keeps room for rounding.
  static constexpr float units_in_a_bound(bool of_sums) { return of_sums ? 15.5F : 127; }
  [[nodiscard]] constexpr int64_t blocks() const { return size / block(); }
  // A block's sum is below 2^17, and a group's has to stay below 2^31.
  [[nodiscard]] constexpr int64_t largest_multiplier() const {
    return blocks() == 1 ? 1 : std::clamp<int64_t>((1 << 14) / blocks(), 1, 256);
  }
  [[nodiscard]] constexpr int64_t first_code() const { return kHeaderWords + 2 * blocks(); }
  [[nodiscard]] constexpr int64_t words() const { return first_code() + size / 4; }
};

}  // namespace lazuli::ir
