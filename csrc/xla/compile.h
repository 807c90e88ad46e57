#pragma once

#include "ir/executable.h"
#include "stablehlo/emit.h"

namespace lazuli::xla {

// A run may use up the remote arrays of `dead_inputs`.
std::unique_ptr<ir::Executable> compile(ir::Graph graph, const std::vector<int>& dead_inputs,
                                        const ir::Shardings& shardings,
                                        const stablehlo::Options& options);

}  // namespace lazuli::xla
