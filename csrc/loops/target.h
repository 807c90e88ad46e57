#pragma once

#include <string>

#include "ir/dtype.h"
#include "plan/calls.h"

namespace lazuli::loops {

// The processor that a plan is made for.
struct Target {
  std::string cpu;
  std::string features;
  // If given, code uses only `features` on this architecture, and `cpu` merely tunes it.
  std::string architecture;
  int vector_bytes = 16;
  int registers = 16;
  bool cheap_masks = false;       // Masked loads and stores cost what plain ones do.
  bool multiplies_pairs = false;  // One instruction adds two bf16 products to each lane.
  bool has_matrices = false;      // Registers of kMatrixSide rows, for GEMMs of bf16 and of bytes.
  bool vector_math = false;       // The process that runs the kernels has SLEEF's functions.
  int64_t l2_bytes = 512 << 10;
  int threads = 1;
  bool allows_winograd = true;
  bool has_packed_weights = false;  // They exist anyway, so even a GEMM of one row reads them.
  bool narrows_weights = false;     // Whoever runs the plan keeps exact 16-bit copies of fp32.
  bool streams_inputs = false;      // What runs between two runs pushes them out of the caches.

  [[nodiscard]] bool outgrows_caches(int64_t bytes) const { return bytes > 8 * l2_bytes; }
  [[nodiscard]] int lanes(ir::DType type = ir::DType::F32) const {
    return vector_bytes / size_of(type);
  }

  // The register tile of a GEMM is plan::kTileRows rows by one panel: it fills the registers, less
  // those that hold a row of the right operand and one element of the left.
  static constexpr int kMatrixSide = 16;
  [[nodiscard]] int panel_vectors() const { return registers >= 32 ? 4 : 2; }
  [[nodiscard]] int panel(ir::DType type) const { return panel_vectors() * lanes(type); }
  // The rows of a register tile that reads its right operand along the summed dimension.
  [[nodiscard]] int few_rows() const { return registers >= 32 ? 4 : 3; }
};

}  // namespace lazuli::loops
