#include "runtime/link.h"

#include <llvm/ADT/SmallPtrSet.h>

#include "base/arena.h"

namespace lazuli::runtime {
namespace {

void add_assumptions(lower::Assumptions& whole, const Compiled::Stage& stage) {
  const lower::Assumptions& own = stage.program->assumptions;
  for (const auto& [param, word] : own.fixed)
    whole.fixed.emplace_back(stage.first_param + param, word);
  for (const int param : own.positive) whole.positive.push_back(stage.first_param + param);
  for (const lower::Assumptions::Digit& digit : own.digits)
    whole.digits.emplace_back(digit).param += stage.first_param;
}

// A program may take over an input only if no other reads it.
void find_weights(Compiled& compiled, const trace::Trace& trace) {
  std::vector<std::pair<const Program*, int>> reader(trace.slots.size());
  compiled.taken_over.resize(trace.slots.size());
  compiled.derived_from.resize(trace.slots.size());
  for (const Compiled::Stage& stage : compiled.stages) {
    const ir::Executable& executable = *stage.program->executable;
    for (int own = 0; own < length(stage.slots); ++own) {
      const int slot = stage.slots[own];
      if (!trace.slots[slot].input) continue;
      const std::pair use(stage.program.get(), own);
      if (reader[slot].first == nullptr) {
        reader[slot] = use;
        compiled.taken_over[slot] = executable.may_take_over(own);
      }
      if (reader[slot] != use) compiled.taken_over[slot] = false;
      if (executable.derives_from(own)) compiled.derived_from[slot] = true;
    }
  }
}

void find_temporaries(Compiled& compiled, const trace::Trace& trace) {
  std::vector<int> numbers(trace.slots.size(), -1);
  for (int i = 0; i < length(compiled.stages); ++i) {
    const Compiled::Stage& stage = compiled.stages[i];
    for (const int slot : stage.slots) {
      if (numbers[slot] >= 0) compiled.temporaries[numbers[slot]].last_stage = i;
    }
    for (const int own : stage.program->output_slots) {
      const int slot = stage.slots[own];
      if (trace.slots[slot].input || trace.slots[slot].live || numbers[slot] >= 0) continue;
      numbers[slot] = length(compiled.temporaries);
      compiled.temporaries.push_back({slot, i, i});
    }
  }
}

void plan_workspace(Compiled& compiled, const trace::Trace& trace) {
  constexpr int64_t kAlignment = 64;
  const auto room = [](int64_t bytes) { return round_up(bytes + 1, kAlignment); };
  Arena arena;
  std::vector<Small<const Compiled::Temporary*>> dying(compiled.stages.size());
  auto next = compiled.temporaries.begin();
  for (int i = 0; i < length(compiled.stages); ++i) {
    for (; next != compiled.temporaries.end() && next->first_stage == i; ++next) {
      next->offset = arena.take(room(trace.slots[next->slot].bytes));
      dying[next->last_stage].push_back(&*next);
    }
    Compiled::Stage& stage = compiled.stages[i];
    const int64_t bytes = room(stage.program->executable->workspace_bytes());
    arena.give_back(stage.workspace = arena.take(bytes), bytes);
    for (const Compiled::Temporary* temporary : dying[i])
      arena.give_back(temporary->offset, room(trace.slots[temporary->slot].bytes));
  }
  compiled.workspace_bytes = arena.size;
}

}  // namespace

void link(Compiled& compiled, const trace::Trace& trace) {
  for (const Compiled::Stage& stage : compiled.stages) add_assumptions(compiled.assumptions, stage);
  find_weights(compiled, trace);
  find_temporaries(compiled, trace);
  plan_workspace(compiled, trace);
}

std::vector<ir::Kernel> Compiled::kernels() const {
  std::vector<ir::Kernel> all;
  for (const Stage& stage : stages) {
    for (const ir::Kernel& kernel : stage.program->executable->kernels()) {
      for (int32_t& origin : all.emplace_back(kernel).origins) origin += stage.first_node;
    }
  }
  return all;
}

size_t Compiled::bytes() const {
  size_t bytes = assumptions.fixed.size() * sizeof(assumptions.fixed[0]);
  llvm::SmallPtrSet<const Program*, 8> counted;
  for (const Stage& stage : stages) {
    bytes += sizeof(stage) + stage.slots.size() * sizeof(int);
    if (counted.insert(stage.program.get()).second) bytes += stage.program->executable->bytes();
  }
  return bytes;
}

}  // namespace lazuli::runtime
