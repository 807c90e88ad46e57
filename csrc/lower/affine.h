// Folds what a network does to each channel of an integer convolution's sums into one multiply-add.
#pragma once

#include "lower/call.h"

namespace lazuli::lower {

// base * scale + offset, where the other two vary along dimension 1 at most.
struct Affine {
  Value base, scale, offset;

  // Looks through such steps only if they start from those sums, which are far less exact anyway.
  static Affine of(Value x);
  // Either may be absent.
  [[nodiscard]] Affine then(Value factor, Value addend) const;
  [[nodiscard]] Value value() const;
};

}  // namespace lazuli::lower
