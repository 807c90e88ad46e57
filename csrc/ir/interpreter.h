#pragma once

#include "ir/executable.h"
#include "ir/graph.h"

namespace lazuli::ir {

// Runs a graph one element at a time. It is slow, and it is what the primitives mean.
std::unique_ptr<Executable> make_interpreter(Graph graph);

}  // namespace lazuli::ir
