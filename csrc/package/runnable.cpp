#include "package/runnable.h"

#include <cstring>

#include "base/memory.h"
#include "package/failure.h"
#include "package/routines.h"
#include "plan/split.h"

namespace lazuli::package {
namespace {

// A tensor of each size: the one that is given, or else memory of its own.
struct Buffers {
  explicit Buffers(const Words& bytes, std::span<char* const> given = {}) {
    for (int i = 0; i < length(bytes); ++i) {
      const bool is_given = i < length(given) && given[i] != nullptr;
      at.push_back(is_given ? given[i] : own.emplace_back(memory::block(bytes[i])).get());
    }
  }

  std::vector<char*> at;
  std::vector<memory::Block> own;
};

// The first operands are the state, and the bodies are the condition and the next state.
void run_while(const Runnable::Context& context, const Words& bytes, std::span<Runnable> bodies,
               std::span<char* const> operands, std::span<char* const> results) {
  std::vector<char*> now(operands.begin(), operands.end());
  const std::array turns{Buffers(bytes), Buffers(bytes)};
  char goes_on = 0;
  for (int turn = 0;; turn ^= 1) {
    bodies[0].run(context, now, std::array{&goes_on});
    if (goes_on == 0) break;
    bodies[1].run(context, now, turns[turn].at);
    std::ranges::copy(turns[turn].at, now.begin());
  }
  for (int i = 0; i < length(bytes); ++i) {
    if (results[i] != nullptr) std::memcpy(results[i], now[i], bytes[i]);
  }
}

}  // namespace

Runnable::Runnable(Schedule schedule, const File& file, std::span<const executor::Code> kernels)
    : schedule_(std::move(schedule)),
      inputs_(schedule_.inputs.size()),
      outputs_(schedule_.outputs.size()) {
  for (const int32_t kernel : schedule_.kernels) kernels_.push_back(kernels[kernel]);
  for (const int32_t blob : schedule_.weights)
    weights_.push_back(const_cast<char*>(file.data(blob)));
  for (Routine& routine : schedule_.routines) {
    std::vector<Runnable>& bodies = bodies_.emplace_back();
    for (Schedule& body : routine.bodies) bodies.emplace_back(std::move(body), file, kernels);
  }
}

void Runnable::run(const Context& context, std::span<char* const> inputs,
                   std::span<char* const> outputs, int64_t least_bytes) {
  const auto address = [&](const Binding& binding) {
    switch (binding.kind) {
      case Binding::Input: return inputs[binding.index];
      case Binding::Output: return outputs[binding.index];
      case Binding::State: return context.states[binding.index].get();
      case Binding::Constant: return const_cast<char*>(context.file.data(binding.index));
      default: return static_cast<char*>(nullptr);
    }
  };
  std::ranges::transform(schedule_.inputs, inputs_.begin(), address);
  std::ranges::transform(schedule_.outputs, outputs_.begin(), address);
  plan::Plan& plan = schedule_.plan;
  if (threads_ != context.threads) plan::split(plan, threads_ = context.threads);

  const int threads = std::min(context.threads, plan.threads);
  const memory::Block workspace =
      memory::workspace(std::max(executor::workspace_bytes(plan, threads), least_bytes));
  executor::Arguments arguments{context.crew,     inputs_, outputs_,
                                schedule_.params, threads, weights_};
  arguments.workspace = workspace.get();
  int failed = 0;
  arguments.on_failure = [&](int launch) { failed = launch; };
  arguments.call = [this, &context](int number, auto operands, auto results) {
    call(context, number, operands, results);
    return true;
  };
  if (!executor::run(plan, kernels_, arguments)) {
    throw Failure(LAZULI_BAD_INDEX, "an index or another operand is out of range in ",
                  plan.names.at(failed));
  }
}

void Runnable::call(const Context& context, int number, std::span<char* const> operands,
                    std::span<char* const> results) {
  const Routine& routine = schedule_.routines[number];
  const RoutineCall on_rows{routine.sizes, operands, results, context.crew, context.threads};
  switch (routine.kind) {
    case Routine::Argsort: return argsort(on_rows);
    case Routine::Fourier: return fourier(on_rows);
    case Routine::Cond:
      return bodies_[number][*operands[0] != 0 ? 0 : 1].run(context, operands,
                                                            Buffers(routine.sizes, results).at);
    case Routine::While:
      return run_while(context, routine.sizes, bodies_[number], operands, results);
    default: throw Failure(LAZULI_BAD_FILE, context.file.path(), " is damaged: a call is missing");
  }
}

}  // namespace lazuli::package
