#pragma once

#include <optional>

#include "stablehlo/builder.h"

namespace lazuli::stablehlo {

// A part of a graph, as a function.
struct Function {
  // A value that enters or leaves, with any shape of as many elements.
  struct Port {
    ir::Id value;
    Dims shape;
    int becomes = -1;                 // For a donated argument, the result that takes its memory.
    std::optional<DType> dtype = {};  // Of an argument, if the graph reads it as another.
  };
  std::vector<Port> arguments;
  std::vector<ir::Id> body;  // In order.
  std::vector<Port> results;
  // If it is not 0, a last argument holds the bits of that many params, as i64.
  int64_t num_params = 0;
};

struct Options {
  Precision of_matmuls = Precision::Highest, of_convolutions = Precision::Highest;
  std::span<const ir::Word> params;    // Compiled in, for a function that does not take them.
  std::span<const std::string> notes;  // A comment for each origin, or nothing.
};

// A module with the function as its `main`. Checks become comments, and ATen's calls become custom
// calls that are only for reading.
std::string emit(const ir::Graph& graph, const Function& function, const Options& options);

// All of a graph, with flat arguments and results.
Function whole(const ir::Graph& graph);

// How many params the nodes reach into.
int64_t params_used(const ir::Graph& graph, std::span<const ir::Id> nodes);

}  // namespace lazuli::stablehlo
