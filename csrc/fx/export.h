#pragma once

#include "fx/template.h"

namespace lazuli::fx {

// A graph as a StableHLO module that needs nothing of ours, and the position of the call that makes
// each of its checks. If it has any, a last result is the number of the first that fails, counted
// from 1, or 0. Each view is a dense, row-major tensor that has a slot to itself.
// Throws c10::ValueError for an operator that only ATen can run.
std::pair<std::string, std::vector<int>> export_stablehlo(const Template& graph,
                                                          const std::vector<View>& inputs,
                                                          const std::vector<View>& outputs,
                                                          const std::vector<int64_t>& values);

}  // namespace lazuli::fx
