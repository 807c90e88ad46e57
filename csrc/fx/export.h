#pragma once

#include "fx/template.h"

namespace lazuli::fx {

// A graph as a StableHLO module that needs nothing of ours. Each view is a dense, row-major tensor
// that has a slot to itself. Throws c10::ValueError for an operator that only ATen can run.
std::string export_stablehlo(const Template& graph, const std::vector<View>& inputs,
                             const std::vector<View>& outputs, const std::vector<int64_t>& values);

}  // namespace lazuli::fx
