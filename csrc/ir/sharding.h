// How an array is spread over XLA's devices.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace lazuli::ir {

// The texts are in Shardy's notation. Without a mesh it only gives a shape: the array is whole.
struct Sharding {
  struct Dim {
    int64_t size;
    int64_t parts = 1;
    std::string axes;  // `"x", "y"`
    auto operator<=>(const Dim&) const = default;
  };
  std::string mesh;  // `["x"=4, "y"=2]`
  DType dtype;
  std::vector<Dim> dims;

  static Sharding whole(DType dtype, DimsRef shape);
  [[nodiscard]] Dims shape() const;
  [[nodiscard]] int64_t devices() const;
  // The same text for meshes whose devices are in the same order.
  [[nodiscard]] std::string_view order() const {
    return std::string_view(mesh).substr(mesh.find(']'));
  }
  // XLA takes and gives only arrays whose shards are equal.
  [[nodiscard]] Dims padded_shape() const;
  // Equal shardings have one address, which stays valid for ever.
  [[nodiscard]] const Sharding* interned() const;
  auto operator<=>(const Sharding&) const = default;
};

inline bool is_on_a_mesh(const Sharding* sharding) {
  return sharding != nullptr && !sharding->mesh.empty();
}

// Those of a graph's inputs and outputs. Null is a flat array that each device has whole.
struct Shardings {
  std::vector<const Sharding*> inputs, outputs;
  bool has_mesh = false;  // Then XLA chooses for an output that has none and replaces no input.

  // With those of the graph's constraints, but none that is whole.
  [[nodiscard]] std::vector<const Sharding*> on_meshes(const Graph& graph) const;
  [[nodiscard]] const Sharding* some_on_a_mesh(const Graph& graph) const {
    const std::vector<const Sharding*> all = has_mesh ? on_meshes(graph) : decltype(all)();
    return all.empty() ? nullptr : all[0];
  }
};

}  // namespace lazuli::ir
