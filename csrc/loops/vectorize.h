#pragma once

#include "loops/nest.h"
#include "loops/target.h"

namespace lazuli::loops {

// The axis of a loop that vectors run along, or -1, and the cycles it is expected to take.
struct Vectorization {
  int axis = -1;
  double cost = 0;
};
Vectorization vectorize(const Nest& nest, const Target& target);

}  // namespace lazuli::loops
