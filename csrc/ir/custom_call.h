// The extern calls that run inside an XLA program, and not in ATen.
#pragma once

#include "ir/graph.h"
#include "ir/sharding.h"

namespace lazuli::ir {

struct XlaCall : ExternCall {
  [[nodiscard]] bool has_effects() const final { return false; }
  [[nodiscard]] bool run(std::span<char* const> /*operands*/, std::span<char* const> /*results*/,
                         std::span<const Word> /*params*/) const final {
    return false;
  }
};

// Null if the node is anything else.
template <class Call>
const Call* call_of(const Graph& graph, const Node& node) {
  if (node.op != Op::Extern) return nullptr;
  return dynamic_cast<const Call*>(graph.externs[node.attrs[0]].get());
}

// A kernel of XLA's platform.
struct CustomCall final : XlaCall {
  struct Result {
    DType dtype;
    Dims shape;
    Dims order;  // Of its dimensions in memory, outermost first. Operands are row-major.
  };
  std::string target, descriptor;
  std::vector<Result> results;

  [[nodiscard]] std::string name() const override { return target; }
};

// Gives its operand, and tells the partitioner how that is spread.
struct ShardingConstraint final : XlaCall {
  explicit ShardingConstraint(const Sharding* sharding) : sharding(sharding) {}
  [[nodiscard]] std::string name() const override { return "sharding_constraint"; }

  const Sharding* sharding;
};

// Combines its flat operand with that of every other process.
struct AllReduce final : XlaCall {
  explicit AllReduce(Op combine) : combine(combine) {}
  [[nodiscard]] std::string name() const override { return "all_reduce"; }

  Op combine;
};

}  // namespace lazuli::ir
