#pragma once

#include <string>

#include "ir/dtype.h"

namespace lazuli::cpu {

// What the host offers, narrowed by the `vector_bits` setting.
struct Target {
  std::string cpu;
  std::string features;
  int vector_bytes = 16;
  int registers = 16;
  bool cheap_masks = false;       // Masked loads and stores cost what plain ones do.
  bool multiplies_pairs = false;  // One instruction adds two bf16 products to each lane.
  int64_t l2_bytes = 512 << 10;

  [[nodiscard]] int lanes(ir::DType type = ir::DType::F32) const {
    return vector_bytes / size_of(type);
  }

  // The register tile of a product is kTileRows rows by one panel: it fills the registers, less
  // those that hold a row of the right operand and one element of the left.
  static constexpr int kTileRows = 6;
  [[nodiscard]] int panel_vectors() const { return registers >= 32 ? 4 : 2; }
  [[nodiscard]] int panel(ir::DType type) const { return panel_vectors() * lanes(type); }
  // The most rows for which a product reads its right operand along the summed dimension.
  [[nodiscard]] int few_rows() const { return registers >= 32 ? 4 : 2; }

  // Whether blocks of this type are transposed in registers.
  [[nodiscard]] bool transposes(ir::DType type) const {
    return size_of(type) >= (cheap_masks ? 2 : 4);
  }

  // `bits` of 0, or more than the host has, means the host's width.
  static const Target& host(int bits = 0);
};

}  // namespace lazuli::cpu
