#pragma once

#include "ir/graph.h"

namespace lazuli::ir {

// A kernel of XLA's platform. Unlike any other extern call, it runs inside the program.
struct CustomCall final : ExternCall {
  struct Result {
    DType dtype;
    Dims shape;
    Dims order;  // Of its dimensions in memory, outermost first. Operands are row-major.
  };
  std::string target, descriptor;
  std::vector<Result> results;

  // Null if the node is anything else.
  static const CustomCall* of(const Graph& graph, const Node& node) {
    if (node.op != Op::Extern) return nullptr;
    return dynamic_cast<const CustomCall*>(graph.externs[node.attrs[0]].get());
  }

  [[nodiscard]] std::string name() const override { return target; }
  [[nodiscard]] bool has_effects() const override { return false; }
  [[nodiscard]] bool run(std::span<char* const> /*operands*/, std::span<char* const> /*results*/,
                         std::span<const Word> /*params*/) const override {
    return false;
  }
};

}  // namespace lazuli::ir
