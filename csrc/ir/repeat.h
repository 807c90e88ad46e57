// A graph that runs once for each position of some sequences, and carries a state from one to the
// next, as `jax.lax.scan` does. The graph around it sees one call, so its size and its compile do
// not grow with theirs. The CPU back end makes it a For.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include "ir/value.h"

namespace lazuli::ir {

// Its operands are the step's inputs: the state, the sequences, and then the constants. Its results
// are a stack for each output of the step, the first of which is the next state; and the last
// state.
struct Repeat final : ExternCall {
  Graph step;
  int sequences = 0;
  Dims input_bytes;
  int64_t count = 0;
  bool backwards = false;

  [[nodiscard]] std::string name() const override;
  [[nodiscard]] bool has_effects() const override { return false; }
  // In the interpreter. This is what defines it.
  [[nodiscard]] bool run(std::span<char* const> operands, std::span<char* const> results,
                         std::span<const Word> params) const override;

  // Null unless the node is such a call.
  static const Repeat* of(const Graph& graph, const Node& node) {
    return node.op == Op::Extern ? dynamic_cast<const Repeat*>(graph.externs[node.attrs[0]].get())
                                 : nullptr;
  }
};

// Null values pass through as they are.
struct StepOperands {
  Value state;
  Values sequences;  // Along their first dimension; a step sees one position of each.
  Values constants;
};

struct Repeated {
  Values stacks;  // Of each result of the step, by position.
  Value last_state;
};

// The first result of `step` is the next state.
Repeated repeat(const StepOperands& operands, bool backwards,
                llvm::function_ref<Values(const StepOperands&)> step);

}  // namespace lazuli::ir
