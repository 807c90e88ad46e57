#pragma once

#include "runtime/compile.h"

namespace lazuli::runtime {

// Given the stages, fills in what they assume as a whole, and plans the memory between them.
void link(Compiled& compiled, const trace::Trace& trace);

}  // namespace lazuli::runtime
