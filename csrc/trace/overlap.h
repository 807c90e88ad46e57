// Finds a write that lands in memory which the same call also uses.
#pragma once

#include "base/dims.h"

namespace lazuli::trace {

// The addresses from a tensor's first byte to its last.
struct Extent {
  uintptr_t begin, end;
  int tensor;
  bool written;
};

// Whether `clash` holds for two extents that meet, of which one is written. Sorting keeps this
// quick for an optimizer's thousands of tensors.
bool any_clash(Small<Extent, 8> extents, const auto& clash) {
  std::ranges::sort(extents, {}, &Extent::begin);
  for (const Extent* a = extents.begin(); a != extents.end(); ++a) {
    for (const Extent* b = a + 1; b != extents.end() && b->begin < a->end; ++b) {
      if ((a->written || b->written) && b->begin < b->end && clash(*a, *b)) return true;
    }
  }
  return false;
}

}  // namespace lazuli::trace
