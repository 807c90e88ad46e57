#pragma once

#include "ir/graph.h"
#include "ir/sharding.h"

namespace lazuli::passes {

// PyTorch merges dimensions for its matmuls, but a merged one can be sharded only by its outermost
// factor. This computes on the factors, and merges them only where an operator needs that.
void keep_dimensions_apart(ir::Graph& graph, const ir::Shardings& shardings);

}  // namespace lazuli::passes
