// What a program for several devices tells XLA's partitioner, and what it keeps from it.
#pragma once

#include "ir/sharding.h"
#include "stablehlo/builder.h"

namespace lazuli::stablehlo {

// Without a mesh, it adds no constraint.
class Partitioning {
 public:
  // `some` is any sharding of the program that is on a mesh, or null.
  Partitioning(Builder& b, const ir::Sharding* some);

  [[nodiscard]] bool has_mesh() const { return devices_ > 0; }
  // Of the meshes that `text_of` has named.
  [[nodiscard]] std::string declarations() const;
  std::string text_of(const ir::Sharding& sharding);

  Tensor constrained(const Tensor& x, const ir::Sharding& sharding);
  // An argument from, and a result to, the shape in which its shards are even.
  Tensor unpadded(const Tensor& x, const ir::Sharding& sharding);
  Tensor padded(Tensor x, const ir::Sharding& sharding);

  Tensor evenly(const Tensor& x, DimsRef dims);
  Tensor convolve(const ir::Node& node, Tensors x, Precision precision);

 private:
  Builder& b_;
  int64_t devices_ = 0;
  std::string order_;
  std::vector<std::string> meshes_;
};

// Across replicas.
Tensor all_reduce(Builder& b, const Tensor& x, Op combine);

}  // namespace lazuli::stablehlo
