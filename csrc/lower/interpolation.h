#pragma once

#include "ir/arithmetic.h"

namespace lazuli::lower {

// Keys' cubic convolution with a = -0.75: the weights of the points at -1, 0, 1 and 2, for a
// position `t` between 0 and 1.
inline ir::Values cubic_weights(ir::Value t) {
  constexpr double kA = -0.75;
  const auto near = [](ir::Value x) { return ((kA + 2) * x - (kA + 3)) * x * x + 1; };
  const auto far = [](ir::Value x) { return ((kA * x - 5 * kA) * x + 8 * kA) * x - 4 * kA; };
  return {far(t + 1), near(t), near(1 - t), far(2 - t)};
}

}  // namespace lazuli::lower
