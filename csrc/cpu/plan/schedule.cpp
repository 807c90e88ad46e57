#include <set>

#include "base/error.h"
#include "cpu/plan/program.h"

namespace lazuli::cpu {
namespace {

// For each step, those that should come first so that it can overwrite a value in place. Unlike
// Step::after, these wishes may form cycles.
std::vector<Small<int>> wishes_of(const Program& program) {
  std::vector<Small<int>> readers(program.buffers.size());
  Small<int> may_fail;
  for (int i = 0; i < length(program.steps); ++i) {
    program.steps[i].for_each_access([&](const Access& access) {
      if (access.buffer >= 0 && !access.written) readers[access.buffer].push_back(i);
    });
    if (program.steps[i].kind >= Step::Call) may_fail.push_back(i);
  }
  // One more, imaginary step stands for "nothing can fail any more".
  const int safe = length(program.steps);
  std::vector<Small<int>> wishes(safe + 1);
  wishes[safe] = may_fail;
  const auto overwrite = [&](int step, int buffer) {
    std::ranges::copy_if(readers[buffer], std::back_inserter(wishes[step]),
                         [&](int reader) { return reader != step; });
    if (program.buffers[buffer].home == Buffer::Input) wishes[step].push_back(safe);
  };
  std::vector<bool> replaced(program.buffers.size());
  for (const Program::Output& output : program.outputs) {
    if (output.replaces < 0) continue;
    replaced[output.replaces] = true;
    for (const int writer : program.buffers[output.buffer].writers)
      overwrite(writer, output.replaces);
  }
  for (int i = 0; i < safe; ++i) {
    if (program.steps[i].kind != Step::Copy) continue;
    const int source = program.steps[i].nest.accesses[0].buffer;
    if (program.buffers[source].home != Buffer::Input || replaced[source]) overwrite(i, source);
  }
  return wishes;
}

}  // namespace

// Keeps the program's own order as far as it can: that is the order in which eager frees memory.
void schedule(Program& program) {
  const int count = length(program.steps);
  const std::vector<Small<int>> wishes = wishes_of(program);
  struct State {
    int needs = 0;
    int wishes = 0;
    Small<int> needed_by, wished_by;
  };
  std::vector<State> states(count + 1);
  for (int i = 0; i <= count; ++i) {
    for (const int earlier : i < count ? program.steps[i].after : wishes[i]) {
      states[earlier].needed_by.push_back(i);
      ++states[i].needs;
    }
    if (i == count) break;
    for (const int earlier : wishes[i]) states[earlier].wished_by.push_back(i);
    states[i].wishes = length(wishes[i]);
  }
  // Ready steps: first those with no open wish, and among them the earliest.
  std::set<std::pair<bool, int>> ready;
  const auto key = [&](int i) { return std::pair(states[i].wishes > 0, i == count ? -1 : i); };
  for (int i = 0; i <= count; ++i) {
    if (states[i].needs == 0) ready.insert(key(i));
  }
  std::vector<int> positions(count);
  int placed = 0;
  int finished = 0;
  for (; !ready.empty(); ++finished) {
    const int i = ready.begin()->second < 0 ? count : ready.begin()->second;
    ready.erase(ready.begin());
    if (i < count) positions[i] = placed++;
    for (const int later : states[i].wished_by) {
      if (--states[later].wishes == 0 && ready.erase({true, later}) > 0) ready.insert(key(later));
    }
    for (const int later : states[i].needed_by) {
      if (--states[later].needs == 0) ready.insert(key(later));
    }
  }
  LAZULI_ASSERT(finished == count + 1);
  for (int i = 0; i < count; ++i) {
    while (positions[i] != i) {
      std::swap(program.steps[i], program.steps[positions[i]]);
      std::swap(positions[i], positions[positions[i]]);
    }
  }
  std::erase_if(program.steps,
                [](const Step& step) { return step.kind == Step::Loop && step.nest.code.empty(); });
}

}  // namespace lazuli::cpu
