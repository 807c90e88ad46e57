#pragma once

#include "loops/target.h"

namespace lazuli::cpu {

// This machine's processor, for one thread. `bits` narrows its vectors; 0, or more than it has,
// leaves them as they are.
const loops::Target& host(int bits = 0);

}  // namespace lazuli::cpu
