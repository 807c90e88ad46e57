#include "cpu/narrow.h"

#include <bit>

#include "base/memory.h"

namespace lazuli::cpu {
namespace {

// Each gives the 16 bits, and sets some of `lost` if they do not mean the same.
uint32_t as_bf16(uint32_t bits, uint32_t& lost) {
  lost |= bits & 0xFFFF;
  return bits >> 16;
}

// Infinities and NaN count as lost.
uint32_t as_fp16(uint32_t bits, uint32_t& lost) {
  constexpr uint32_t kLeastNormal = 113 << 23, kLargest = std::bit_cast<uint32_t>(65504.0F);
  const uint32_t magnitude = bits & INT32_MAX;
  // A denormal is a whole number of steps of 2^-24.
  const auto small = std::bit_cast<float>(std::min(magnitude, kLeastNormal));
  const auto steps = static_cast<int32_t>(small * 0x1p24F);
  const uint32_t back = std::bit_cast<uint32_t>(static_cast<float>(steps) * 0x1p-24F);
  const bool is_denormal = magnitude < kLeastNormal;
  lost |= is_denormal ? back ^ magnitude : (magnitude & 0x1FFF) | (magnitude > kLargest ? 1 : 0);
  return (bits >> 16 & 0x8000) | (is_denormal ? steps : (magnitude - (112 << 23)) >> 13);
}

template <auto Narrow>
std::shared_ptr<char> narrowed_by(std::span<const float> values) {
  // Other weights show among their first values, before any memory is taken.
  constexpr size_t kSample = 256;
  uint32_t lost = 0;
  for (const float value : values.first(std::min(kSample, values.size())))
    Narrow(std::bit_cast<uint32_t>(value), lost);
  if (lost != 0) return nullptr;
  std::shared_ptr<char> copy = memory::block(static_cast<int64_t>(2 * values.size()));
  auto* to = std::bit_cast<uint16_t*>(copy.get());
  for (size_t i = 0; i < values.size(); ++i)
    to[i] = static_cast<uint16_t>(Narrow(std::bit_cast<uint32_t>(values[i]), lost));
  return lost == 0 ? copy : nullptr;
}

}  // namespace

std::shared_ptr<char> narrowed(std::span<const float> values, ir::DType dtype) {
  return dtype == ir::DType::BF16 ? narrowed_by<as_bf16>(values) : narrowed_by<as_fp16>(values);
}

}  // namespace lazuli::cpu
