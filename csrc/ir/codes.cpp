#include "ir/codes.h"

#include <array>
#include <cmath>
#include <vector>

#include "ir/scalar.h"

namespace lazuli::ir {
namespace {

double number_at(const char* address, DType dtype) { return to_double(load(address, dtype)); }

// Of the block at `floats`; infinite if any is not finite.
float bound_of(LeftGroup group, const char* floats) {
  const auto magnitude = [&](int64_t i) {
    const auto x =
        static_cast<float>(i < group.block() ? number_at(floats + 4 * i, DType::F32) : 0);
    return std::isnan(x) ? INFINITY : std::abs(x);
  };
  const auto pair = [&](int64_t i) { return magnitude(i) / 8 + magnitude(i + 1) / 8; };
  float bound = 0;
  if (!group.bounds_sums()) {
    for (int64_t i = 0; i < group.block(); ++i) bound = std::max(bound, magnitude(i));
  } else {
    for (int64_t i = 0; i < group.block(); i += 2) bound = std::max(bound, pair(i));
    for (const int64_t i : {0, 2})
      bound = std::max(bound, ((pair(i) + pair(i + 8)) + (pair(i + 4) + pair(i + 12))) / 2);
  }
  return bound;
}

}  // namespace

void encode_group(LeftGroup group, const char* floats, char* words) {
  std::vector<float> bounds(group.blocks());
  for (int64_t i = 0; i < group.blocks(); ++i)
    bounds[i] = bound_of(group, floats + 4 * i * group.block());
  const auto most = static_cast<float>(group.largest_multiplier());
  const float units = LeftGroup::units_in_a_bound(group.bounds_sums());
  const float step = std::max(std::ranges::max(bounds) / (units * most), LeftGroup::kLeastStep);
  store(words, DType::F32, to_word(std::isinf(step) ? NAN : step));
  if (std::isinf(step)) return;
  int64_t total = 0;
  for (int64_t i = 0; i < group.blocks(); ++i) {
    const float steps = std::clamp(std::ceil(bounds[i] / (step * units)), 1.0F, most);
    const auto multiplier = static_cast<int64_t>(steps);
    std::array<int64_t, 2> halves{};
    for (int64_t k = i * group.block(); k < (i + 1) * group.block(); ++k) {
      const auto x = static_cast<float>(number_at(floats + 4 * k, DType::F32));
      const int64_t code = std::lrint(x / (steps * step));
      store(words + 4 * group.first_code() + k, DType::I8, code);
      halves[k / 2 % 2] += code;
      total += code * multiplier;
    }
    for (int64_t half = 0; half < 2; ++half) {
      char* at = words + 4 * (LeftGroup::kHeaderWords + i) + 2 * half;
      store(at, DType::I16, multiplier);
      store(at + 4 * group.blocks(), DType::I16, -middle_code(group.coding) * halves[half]);
    }
  }
  store(words + 4, DType::F32, to_word(step * static_cast<float>(total)));
  store(words + 4 * LeftGroup::kStepsWord, DType::I32, total);
}

double dot_of_group(LeftGroup group, const char* left, const char* right) {
  int64_t sum = 0;
  for (int64_t k = 0; k < group.size; ++k) {
    const Word code = group.coding == Coding::NibbleGroups
                          ? load(right + 4 + k / 8 * 4 + k % 4, DType::U8) >> (k & 4) & 15
                          : load(right + 4 + k, DType::I8);
    sum += load(left + 4 * (LeftGroup::kHeaderWords + k / group.block()), DType::I16) *
           load(left + 4 * group.first_code() + k, DType::I8) * code;
  }
  return number_at(left, DType::F32) * number_at(right, DType::BF16) * static_cast<double>(sum) +
         number_at(left + 4, DType::F32) * number_at(right + 2, DType::BF16);
}

int64_t dot_of_words(Coding coding, const char* left, const char* right) {
  const DType left_type = coding == Coding::UnsignedBytes ? DType::U8 : DType::I8;
  int64_t sum = 0;
  for (int k = 0; k < 4; ++k) sum += load(left + k, left_type) * load(right + k, DType::I8);
  return sum;
}

}  // namespace lazuli::ir
