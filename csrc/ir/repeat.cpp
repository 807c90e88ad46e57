#include "ir/repeat.h"

#include "base/text.h"
#include "ir/interpreter.h"

namespace lazuli::ir {

std::string Repeat::name() const { return str("a step, ", count, " times"); }

bool Repeat::run(std::span<char* const> operands, std::span<char* const> results,
                 std::span<const Word> /*params*/) const {
  const std::unique_ptr<Executable> interpreter = make_interpreter(step);
  std::vector<char> state(operands[0], operands[0] + input_bytes[0]);
  std::vector<std::vector<char>> made;
  Small<char*> outputs;
  for (const Output& output : step.outputs)
    outputs.push_back(made.emplace_back(step[output.value].bytes()).data());
  std::vector<InputBuffer> inputs(operands.size(), {state.data()});
  for (int64_t done = 0; done < count; ++done) {
    const int64_t position = backwards ? count - 1 - done : done;
    for (int i = 1; i < length(operands); ++i)
      inputs[i].data = operands[i] + (i <= sequences ? position * input_bytes[i] : 0);
    if (!interpreter->run({inputs, outputs})) return false;
    for (int i = 0; i < length(made); ++i) {
      if (results[i] != nullptr)
        std::ranges::copy(made[i], results[i] + position * std::ssize(made[i]));
    }
    std::ranges::copy(made[0], state.begin());
  }
  if (results.back() != nullptr) std::ranges::copy(state, results.back());
  return true;
}

Repeated repeat(const StepOperands& operands, bool backwards,
                llvm::function_ref<Values(const StepOperands&)> step) {
  auto call = std::make_shared<Repeat>();
  call->count = operands.sequences[0].size(0);
  call->backwards = backwards;
  Values outer;
  const auto take = [&](Value value, bool is_sequence) {
    if (!value) return value;
    Dims shape = value.shape();
    if (is_sequence) shape.erase(shape.begin());
    const Value inner = input(call->step, length(outer), value.dtype(), product(shape));
    outer.push_back(value);
    call->sequences += is_sequence ? 1 : 0;
    call->input_bytes.push_back(inner.node().bytes());
    return reshape(inner, shape);
  };
  StepOperands inner{take(operands.state, false)};
  for (const Value value : operands.sequences) inner.sequences.push_back(take(value, true));
  for (const Value value : operands.constants) inner.constants.push_back(take(value, false));
  const Values results = step(inner);

  const Value run = extern_call(operands.state.graph(), call, outer, length(results) + 1);
  Repeated repeated;
  for (const Value value : results) {
    call->step.outputs.push_back({value.id()});
    repeated.stacks.push_back(
        result(run, length(repeated.stacks), value.dtype(), joined({call->count}, value.shape())));
  }
  repeated.last_state = result(run, length(results), results[0].dtype(), results[0].shape());
  return repeated;
}

}  // namespace lazuli::ir
