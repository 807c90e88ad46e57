// Writing in place is decided here and nowhere else, from the liveness of values that never change.
#include <utility>

#include "base/arena.h"
#include "loops/stages.h"

namespace lazuli::loops {
namespace {

constexpr int64_t kAlignment = 64;

// Whether a statement may write `to` over `from`: every point reads `from` only where it then
// writes.
bool may_overwrite(const Statement& statement, int from, int to) {
  if (statement.kind == Statement::Copy) return true;
  if (!statement.has_code()) return false;
  if (statement.gemm &&
      std::ranges::count(statement.gemm->operands.accesses, from, &Access::variable) > 0) {
    return false;
  }
  const Nest& nest = statement.nest;
  if (std::ranges::count(nest.accesses, to, &Access::variable) != 1) return false;
  const Access& write = *std::ranges::find(nest.accesses, to, &Access::variable);
  bool stored = false;
  for (const Instr& instr : nest.code) {
    if (instr.access < 0) continue;
    const Access& access = nest.accesses[instr.access];
    stored |= access.variable == to;
    if (access.variable == from && (stored || access.written || !access.same_place(write)))
      return false;
  }
  return true;
}

class MemoryPlanner {
 public:
  explicit MemoryPlanner(Program& program)
      : program_(program), variables_(program.variables), lives_(program.variables.size()) {}

  void run() {
    measure_lives(program_.body, false);
    for (const auto& [loop, end] : loops_) keep_through(loop, end);
    for (int i = 0; i < length(statements_); ++i) {
      const Statement& statement = *statements_[i];
      if (statement.kind == Statement::Copy)
        reuse(i, statement.nest.accesses[0].variable, statement.nest.accesses[1].variable);
    }
    for (const Program::Output& output : program_.outputs) {
      if (output.replaces >= 0 && output.variable != output.replaces) send_home(output);
    }
    for (int i = 0; i < length(statements_); ++i) reuse_operands(i);
    place_in_arena();
    std::ranges::move(last_copies_, std::back_inserter(program_.body));
    for (int variable = 0; variable < length(variables_); ++variable) {
      variables_[variable].home = variables_[host(variable)].home;
      variables_[variable].position = variables_[host(variable)].position;
    }
  }

 private:
  // Variables that share memory form a chain; the last one, the host, has the home and the whole
  // life.
  struct Life {
    int first = INT32_MAX;
    int last = -1;
    int first_variable = -1;
    int next = -1;
    bool spans_turns = false;
  };

  int host(int variable) {
    int last = variable;
    while (lives_[last].next >= 0) last = lives_[last].next;
    while (variable != last) variable = std::exchange(lives_[variable].next, last);
    return last;
  }

  void measure_lives(const Seq& body, bool repeats) {
    for (const Statement& statement : body) {
      const int i = length(statements_);
      statements_.push_back(&statement);
      repeats_.push_back(repeats);
      const auto extend = [&](int variable, bool /*written*/) {
        Life& life = lives_[variable];
        life = {std::min(life.first, i), i, variable};
      };
      statement.for_each_use(extend, statement.is_launch());
      if (program_.is_atomic && statement.may_fail()) last_failure_ = i;
      if (statement.is_launch()) continue;
      measure_lives(statement.body, repeats || statement.kind == Statement::For);
      measure_lives(statement.otherwise, repeats);
      if (statement.kind == Statement::For) loops_.emplace_back(i, length(statements_));
    }
  }

  // Every turn needs what lives outside the For's body, which then overwrites none of that.
  void keep_through(int loop, int end) {
    if (last_failure_ > loop) last_failure_ = std::max(last_failure_, end - 1);
    statements_[loop]->for_each_use([&](int variable, bool /*written*/) {
      Life& life = lives_[variable];
      if (life.first > loop && life.last < end && variables_[variable].home == Variable::Nowhere)
        return;
      life.first = std::min(life.first, loop);
      life.last = std::max(life.last, end - 1);
      life.spans_turns = true;
    });
  }

  // Lets statement `i` write `to` over `from`, if that is the end of one and the start of the
  // other.
  bool reuse(int i, int from, int to) {
    Life& earlier = lives_[from];
    Life& later = lives_[host(to)];
    if (repeats_[i] && (earlier.spans_turns || lives_[to].spans_turns)) return false;
    if (variables_[from].home != Variable::Nowhere || earlier.next >= 0 || earlier.last != i ||
        later.first != i || later.first_variable != to ||
        variables_[host(to)].home == Variable::Input ||
        variables_[from].bytes != variables_[to].bytes ||
        !may_overwrite(*statements_[i], from, to)) {
      return false;
    }
    later.first = earlier.first;
    later.first_variable = earlier.first_variable;
    earlier.next = host(to);
    return true;
  }

  void send_home(const Program::Output& output) {
    Variable& result = variables_[output.variable];
    Life& life = lives_[output.variable];
    const int last_read = lives_[output.replaces].last;
    if (result.bytes == 0) return;
    if (life.first > last_failure_ &&
        (life.first > last_read ||
         (life.first == last_read &&
          may_overwrite(*statements_[life.first], output.replaces, life.first_variable)))) {
      result.home = Variable::Input;
      result.position = variables_[output.replaces].position;
      return;
    }
    // The old value is needed for too long: the new one waits in the arena until the end.
    result.home = Variable::Nowhere;
    life.last = length(statements_) + length(last_copies_);
    Statement& copy = last_copies_.emplace_back(Statement{.kind = Statement::Copy});
    copy.nest.accesses = {{.variable = output.variable},
                          {.variable = output.replaces, .written = true}};
  }

  void reuse_operands(int i) {
    const Statement& statement = *statements_[i];
    if (!statement.has_code() || statement.ordered) return;
    for (const Access& write : statement.nest.accesses) {
      if (!write.written ||
          statement.nest.reach(write) * size_of(write.dtype) != variables_[write.variable].bytes) {
        continue;
      }
      for (const Access& read : statement.nest.accesses) {
        if (read.variable < 0 || read.written || !reuse(i, read.variable, write.variable)) continue;
        if (statement.gemm) ++program_.fused_in_place;
        break;
      }
    }
  }

  void place_in_arena() {
    std::vector<Small<int>> born(statements_.size() + last_copies_.size());
    std::vector<Small<int>> dying(born.size());
    for (int variable = 0; variable < length(variables_); ++variable) {
      const Life& life = lives_[variable];
      if (variables_[variable].home != Variable::Nowhere || life.next >= 0 || life.last < 0)
        continue;
      born[life.first].push_back(variable);
      dying[life.last].push_back(variable);
    }
    Arena arena;
    const auto room = [&](int variable) {
      return round_up(variables_[variable].bytes + 1, kAlignment);
    };
    for (int i = 0; i < length(born); ++i) {
      for (const int variable : born[i]) {
        variables_[variable].home = Variable::Arena;
        variables_[variable].position = arena.take(room(variable));
      }
      for (const int variable : dying[i])
        arena.give_back(variables_[variable].position, room(variable));
    }
    program_.arena_bytes = arena.size;
  }

  Program& program_;
  std::vector<Variable>& variables_;
  std::vector<Life> lives_;
  // The tree in the order of its text, down to the launches, and which of those are in a For.
  std::vector<const Statement*> statements_;
  std::vector<bool> repeats_;
  std::vector<std::pair<int, int>> loops_;  // Each For and its end, inner ones first.
  Seq last_copies_;
  int last_failure_ = -1;
};

}  // namespace

void plan_memory(Program& program) { MemoryPlanner(program).run(); }

}  // namespace lazuli::loops
