#pragma once

#include "stablehlo/emit.h"

namespace lazuli::xla {

// A program for XLA, and what the host does once it has run.
struct Stage {
  stablehlo::Function function;
  ir::Id call = ir::kNone;  // A call of ATen to make.
  ir::Id flag = ir::kNone;  // The run fails if it is set.
};

// Leaves at most one check, since each takes a download.
void merge_checks(ir::Graph& graph);

// One stage for each call of ATen, one for the check, and a last one whose results are the graph's
// outputs, in order. Work is put off to the last stage that can do it, and only that one takes over
// inputs: those that outputs replace, and `dead_inputs`.
std::vector<Stage> split_into_stages(const ir::Graph& graph, const std::vector<int>& dead_inputs);

}  // namespace lazuli::xla
