#pragma once

#include <optional>

#include "ir/sharding.h"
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
    const ir::Sharding* sharding = nullptr;  // It takes the place of `shape` and `dtype`.
    bool is_open =
        false;  // On a mesh, XLA chooses its sharding. Otherwise it is whole without one.

    void leave_open(const ir::Graph& graph) {
      is_open = graph[value].numel() > 1;
      if (is_open) shape = graph[value].shape;
    }
  };
  std::vector<Port> arguments;
  std::vector<ir::Id> body;  // In order.
  std::vector<Port> results;
  // If it is not 0, a last argument holds the bits of that many params, as i64.
  int64_t num_params = 0;
  // Any of the graph's that is on a mesh. Without one, sharding constraints are left out.
  const ir::Sharding* some_sharding = nullptr;

  [[nodiscard]] bool has_mesh() const { return some_sharding != nullptr; }
};

struct Options {
  Precision of_matmuls = Precision::Highest, of_convolutions = Precision::Highest;
  std::span<const ir::Word> params;    // Compiled in, for a function that does not take them.
  std::span<const std::string> notes;  // A comment for each origin, or nothing.
  bool names_origins = false;          // As "op12", in the locations of operations.
  bool is_for_cpu = false;
};

// A module with the function as its `main`. Checks become comments, and ATen's calls become custom
// calls that are only for reading.
std::string emit(const ir::Graph& graph, const Function& function, const Options& options);

// All of a graph. Its arguments and results are flat, unless they have shardings.
Function whole(const ir::Graph& graph, const ir::Shardings& shardings = {});

// How many params the nodes reach into.
int64_t params_used(const ir::Graph& graph, std::span<const ir::Id> nodes);

}  // namespace lazuli::stablehlo
