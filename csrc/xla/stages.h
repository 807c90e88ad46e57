#pragma once

#include "stablehlo/emit.h"

namespace lazuli::xla {

// A program for XLA, and what the host does once it has run.
struct Stage {
  stablehlo::Function function;
  ir::Id call = ir::kNone;    // An extern call to make.
  std::vector<ir::Id> flags;  // The run fails if one of these is set.
};

// One stage for each extern call, one for the checks, and a last one whose results are the graph's
// outputs, in order. Work is put off to the last stage that can do it, and only that one takes over
// inputs: those that outputs replace, and `dead_inputs`.
std::vector<Stage> split_into_stages(const ir::Graph& graph, const std::vector<int>& dead_inputs);

}  // namespace lazuli::xla
