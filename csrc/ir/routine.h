// A call that the runtime of packages runs by itself, where a step would call ATen.
#pragma once

#include "ir/graph.h"

namespace lazuli::ir {

// package/format.h and package/routines.h say what each does with its sizes.
struct Routine final : ExternCall {
  Routine(std::string routine, Dims sizes, Dims bodies = {})
      : routine(std::move(routine)), sizes(std::move(sizes)), bodies(std::move(bodies)) {}

  [[nodiscard]] std::string name() const override { return routine; }
  // A body may have checks.
  [[nodiscard]] bool has_effects() const override { return !bodies.empty(); }
  [[nodiscard]] bool run(std::span<char* const> /*operands*/, std::span<char* const> /*results*/,
                         std::span<const Word> /*params*/) const override {
    return false;
  }

  std::string routine;
  Dims sizes;
  Dims bodies;  // Among those of the graph's example.
};

}  // namespace lazuli::ir
