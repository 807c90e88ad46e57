// How an array is spread over XLA's devices.
#pragma once

#include <compare>
#include <string>
#include <vector>

#include "base/dims.h"
#include "ir/dtype.h"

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
};

}  // namespace lazuli::ir
