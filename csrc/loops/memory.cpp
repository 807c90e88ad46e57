// Writing in place is decided here and nowhere else, from the liveness of values that never change.
#include <utility>

#include "loops/arena.h"
#include "loops/stages.h"

namespace lazuli::loops {
namespace {

constexpr int64_t kAlignment = 64;

// Whether a statement may write `to` over `from`: every point reads `from` only where it then
// writes.
bool may_overwrite(const Statement& statement, int from, int to) {
  if (statement.kind == Statement::Copy) return true;
  if (!statement.has_code() || from == statement.guard.variable) return false;
  if (statement.product &&
      std::ranges::count(statement.product->operands.accesses, from, &Access::variable) > 0) {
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
    measure_lives();
    for (int i = 0; i < length(program_.statements); ++i) {
      const Statement& statement = program_.statements[i];
      if (statement.kind == Statement::Copy)
        reuse(i, statement.nest.accesses[0].variable, statement.nest.accesses[1].variable);
    }
    for (const Program::Output& output : program_.outputs) {
      if (output.replaces >= 0 && output.variable != output.replaces) send_home(output);
    }
    for (int i = 0; i < length(program_.statements); ++i) reuse_operands(i);
    place_in_arena();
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
    bool spans_bands = false;
  };

  int host(int variable) {
    int last = variable;
    while (lives_[last].next >= 0) last = lives_[last].next;
    while (variable != last) variable = std::exchange(lives_[variable].next, last);
    return last;
  }

  void measure_lives() {
    for (int i = 0; i < length(program_.statements); ++i) {
      program_.statements[i].for_each_use([&](int variable, bool /*written*/) {
        Life& life = lives_[variable];
        life = {std::min(life.first, i), i, variable};
      });
      if (program_.statements[i].may_fail()) last_failure_ = i;
    }
    for (const Program::Bands& bands : program_.bands) keep_through(bands);
  }

  // Every band needs what lives outside its statements, which then overwrite none of that.
  void keep_through(const Program::Bands& bands) {
    Small<int> outside;
    for (int i = bands.begin; i < bands.end; ++i) {
      program_.statements[i].for_each_use([&](int variable, bool /*written*/) {
        const Life& life = lives_[variable];
        if (life.first < bands.begin || life.last >= bands.end ||
            variables_[variable].home != Variable::Nowhere)
          outside.push_back(variable);
      });
    }
    for (const int variable : outside) {
      Life& life = lives_[variable];
      life.first = std::min(life.first, bands.begin);
      life.last = std::max(life.last, bands.end - 1);
      life.spans_bands = true;
    }
  }

  [[nodiscard]] bool is_in_bands(int i) const {
    const auto next = std::ranges::upper_bound(program_.bands, i, {}, &Program::Bands::end);
    return next != program_.bands.end() && next->begin <= i;
  }

  // Lets statement `i` write `to` over `from`, if that is the end of one and the start of the
  // other.
  bool reuse(int i, int from, int to) {
    Life& earlier = lives_[from];
    Life& later = lives_[host(to)];
    if (is_in_bands(i) && (earlier.spans_bands || lives_[to].spans_bands)) return false;
    if (variables_[from].home != Variable::Nowhere || earlier.next >= 0 || earlier.last != i ||
        later.first != i || later.first_variable != to ||
        variables_[host(to)].home == Variable::Input ||
        variables_[from].bytes != variables_[to].bytes ||
        !may_overwrite(program_.statements[i], from, to)) {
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
          may_overwrite(program_.statements[life.first], output.replaces, life.first_variable)))) {
      result.home = Variable::Input;
      result.position = variables_[output.replaces].position;
      return;
    }
    // The old value is needed for too long: the new one waits in the arena until the end.
    result.home = Variable::Nowhere;
    life.last = length(program_.statements);
    Statement copy{.kind = Statement::Copy};
    copy.nest.accesses = {{.variable = output.variable},
                          {.variable = output.replaces, .written = true}};
    program_.statements.push_back(std::move(copy));
  }

  void reuse_operands(int i) {
    const Statement& statement = program_.statements[i];
    if (!statement.has_code() || statement.sealed) return;
    for (const Access& write : statement.nest.accesses) {
      if (!write.written ||
          statement.nest.reach(write) * size_of(write.dtype) != variables_[write.variable].bytes) {
        continue;
      }
      for (const Access& read : statement.nest.accesses) {
        if (read.variable < 0 || read.written || !reuse(i, read.variable, write.variable)) continue;
        if (statement.product) ++program_.fused_in_place;
        break;
      }
    }
  }

  void place_in_arena() {
    std::vector<Small<int>> born(program_.statements.size());
    std::vector<Small<int>> dying(program_.statements.size());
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
    for (int i = 0; i < length(program_.statements); ++i) {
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
  int last_failure_ = -1;
};

}  // namespace

void plan_memory(Program& program) { MemoryPlanner(program).run(); }

}  // namespace lazuli::loops
