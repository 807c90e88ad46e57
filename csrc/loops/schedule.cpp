// Orders the statements. What one needs must come before it. What it only wishes for should: the
// other readers of a value that it could then overwrite in place. Wishes may form cycles.
#include <map>
#include <set>

#include "base/error.h"
#include "loops/stages.h"

namespace lazuli::loops {
namespace {

// Statements, then milestones. A milestone does nothing: it stands for all that it needs, so that
// many may wish for many with few edges.
class Order {
 public:
  explicit Order(int statements) : statements_(statements), nodes_(statements) {}

  int add_milestone() {
    nodes_.emplace_back();
    return length(nodes_) - 1;
  }

  void need(int later, int earlier) {
    nodes_[earlier].needed_by.push_back(later);
    ++nodes_[later].needs;
  }

  void wish(int later, int earlier) {
    nodes_[earlier].wished_by.push_back(later);
    ++nodes_[later].wishes;
  }

  // Gives way to a statement if a wish has to be refused.
  void hurry(int statement) { nodes_[statement].hurries = true; }

  // The position of each statement. Among those that are ready, the ones with no open wish go
  // first, and otherwise the program's own order holds: that is how eager frees memory.
  std::vector<int> positions() {
    std::set<std::pair<int, int>> ready;
    const auto key = [&](int i) {
      const int waiting = nodes_[i].hurries ? 2 : 3;
      return std::pair(i >= statements_ ? 0 : nodes_[i].wishes == 0 ? 1 : waiting, i);
    };
    for (int i = 0; i < length(nodes_); ++i) {
      if (nodes_[i].needs == 0) ready.insert(key(i));
    }
    std::vector<int> result(statements_);
    int placed = 0;
    while (!ready.empty()) {
      const int i = ready.extract(ready.begin()).value().second;
      if (i < statements_) result[i] = placed++;
      for (const int later : nodes_[i].wished_by) {
        const bool was_ready = ready.erase(key(later)) > 0;
        --nodes_[later].wishes;
        if (was_ready) ready.insert(key(later));
      }
      for (const int later : nodes_[i].needed_by) {
        if (--nodes_[later].needs == 0) ready.insert(key(later));
      }
    }
    LAZULI_ASSERT(placed == statements_);
    return result;
  }

 private:
  struct Node {
    int needs = 0;
    int wishes = 0;
    bool hurries = false;
    Small<int> needed_by, wished_by;
  };
  int statements_;
  std::vector<Node> nodes_;
};

// For each variable that could be overwritten in place, the statements that would do it.
std::map<int, std::set<int>> overwriters_of(const Program& program) {
  std::vector<int> successor_of(program.variables.size(), -1);
  std::map<int, std::set<int>> overwriters;
  for (const Program::Output& output : program.outputs) {
    if (output.replaces < 0) continue;
    successor_of[output.variable] = output.replaces;
    overwriters[output.replaces];
  }
  for (int i = 0; i < length(program.body); ++i) {
    const Statement& statement = program.body[i];
    statement.for_each_use([&](int variable, bool written) {
      if (written && successor_of[variable] >= 0) overwriters[successor_of[variable]].insert(i);
    });
    if (statement.kind != Statement::Copy) continue;
    const int source = statement.nest.accesses[0].variable;
    if (program.variables[source].home != Variable::Input || overwriters.contains(source)) {
      overwriters[source].insert(i);
    }
  }
  return overwriters;
}

void add_wishes(const Program& program, Order& order) {
  const int cannot_fail = order.add_milestone();
  std::vector<Small<int>> readers(program.variables.size());
  for (int i = 0; i < length(program.body); ++i) {
    program.body[i].for_each_use([&](int variable, bool written) {
      if (!written) readers[variable].push_back(i);
    });
    if (program.is_atomic && program.body[i].may_fail()) order.need(cannot_fail, i);
  }
  for (const auto& [variable, overwriters] : overwriters_of(program)) {
    const int unwanted = order.add_milestone();
    for (const int reader : readers[variable]) {
      if (!overwriters.contains(reader)) order.need(unwanted, reader);
    }
    if (program.variables[variable].home == Variable::Input) order.need(unwanted, cannot_fail);
    for (const int overwriter : overwriters) order.wish(overwriter, unwanted);
  }
}

// No input is overwritten before the last check. So what the checks need goes first, even if it has
// to write a copy: an index is far smaller than what it indexes.
void hurry_checks(const Program& program, Order& order) {
  std::vector<bool> reached(program.body.size());
  std::vector<int> waiting;
  for (int i = 0; i < length(program.body); ++i) {
    if (program.is_atomic && program.body[i].may_fail()) waiting.push_back(i);
  }
  while (!waiting.empty()) {
    const int i = waiting.back();
    waiting.pop_back();
    if (reached[i]) continue;
    reached[i] = true;
    order.hurry(i);
    for (const int earlier : program.body[i].after) waiting.push_back(earlier);
  }
}

// Only the outermost statements overwrite inputs, and so have wishes.
void schedule(const Program& program, Seq& statements) {
  Order order(length(statements));
  if (&statements == &program.body) {
    hurry_checks(program, order);
    add_wishes(program, order);
  }
  for (int i = 0; i < length(statements); ++i) {
    for (const int earlier : statements[i].after) order.need(i, earlier);
    statements[i].after.clear();
    statements[i].for_each_body([&](Seq& inner) { schedule(program, inner); });
  }
  std::vector<int> positions = order.positions();
  for (int i = 0; i < length(statements); ++i) {
    while (positions[i] != i) {
      std::swap(statements[i], statements[positions[i]]);
      std::swap(positions[i], positions[positions[i]]);
    }
  }
  std::erase_if(statements, [](const Statement& statement) {
    return statement.kind == Statement::Loop && statement.nest.code.empty();
  });
}

}  // namespace

void schedule(Program& program) { schedule(program, program.body); }

}  // namespace lazuli::loops
