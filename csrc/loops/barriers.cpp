// Lets independent neighbours, such as the projections to query, key and value, share one barrier.
#include "loops/stages.h"

namespace lazuli::loops {
namespace {

struct Use {
  Variable::Home home;
  int64_t begin, end;
  bool written;
  int piece_of;  // The variable, if it writes a piece that no other statement does; or else -1.
};
using Uses = Small<Use, 32>;

void add_uses(const Program& program, const Statement& statement, Uses& uses) {
  const size_t first = uses.size();
  statement.for_each_use([&](int number, bool written) {
    const Variable* v = &program.variables[number];
    while (v->home == Variable::Part) v = &program.variables[program.parts[v->position].variable];
    const Use use{v->home, v->position, v->position + (v->home == Variable::Arena ? v->bytes : 1),
                  written, written && statement.has_code() && !statement.ordered ? number : -1};
    const Use* last = uses.size() > first ? &uses.back() : nullptr;
    // The taps of a window are many uses of one variable.
    if (last == nullptr || last->home != use.home || last->begin != use.begin || written)
      uses.push_back(use);
  });
}

bool conflict(const Uses& some, const Uses& others) {
  return std::ranges::any_of(some, [&](const Use& a) {
    return std::ranges::any_of(others, [&](const Use& b) {
      if (a.piece_of >= 0 && a.piece_of == b.piece_of) return false;
      return (a.written || b.written) && a.home == b.home && a.begin < b.end && b.begin < a.end;
    });
  });
}

void share_barriers(const Program& program, Seq& body) {
  int kept = 0;
  for (int first = 0, end = 0; first < length(body); first = end, ++kept) {
    body[first].for_each_body([&](Seq& inner) { share_barriers(program, inner); });
    Uses group;
    for (; end < length(body) && end - first < plan::kMaxPar && body[end].is_launch() &&
           !body[end].may_fail();
         ++end) {
      Uses own;
      add_uses(program, body[end], own);
      if (conflict(own, group)) break;
      group.append(own);
    }
    end = std::max(end, first + 1);
    if (end - first > 1) {
      Seq together(std::move_iterator(body.begin() + first),
                   std::move_iterator(body.begin() + end));
      body[kept] = {.kind = Statement::Par, .body = std::move(together)};
    } else if (kept != first) {
      body[kept] = std::move(body[first]);
    }
  }
  body.erase(body.begin() + kept, body.end());
}

}  // namespace

void share_barriers(Program& program) { share_barriers(program, program.body); }

}  // namespace lazuli::loops
