#pragma once

#include <array>
#include <cstdint>

namespace lazuli::ir {

// F16 and BF16 are only stored, moved and converted: arithmetic on them happens in F32.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

constexpr int size_of(DType type) {
  return std::array{1, 1, 1, 2, 4, 8, 2, 2, 4, 8}[static_cast<int>(type)];
}

constexpr const char* name(DType type) {
  return std::array{
      "bool", "u8", "i8", "i16", "i32", "i64", "f16", "bf16", "f32", "f64"}[static_cast<int>(type)];
}

constexpr bool is_float(DType type) { return type >= DType::F16; }
constexpr bool is_half(DType type) { return type == DType::F16 || type == DType::BF16; }
constexpr bool is_unsigned(DType type) { return type <= DType::U8; }

// The type that arithmetic on `type` is done in.
constexpr DType widened(DType type) { return is_half(type) ? DType::F32 : type; }

constexpr DType integer_of_size(int bytes) {
  if (bytes <= 2) return bytes == 1 ? DType::U8 : DType::I16;
  return bytes == 4 ? DType::I32 : DType::I64;
}

}  // namespace lazuli::ir
