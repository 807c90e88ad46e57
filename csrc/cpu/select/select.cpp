// Walks a program's tree, and gives each statement its node of the plan.
#include <utility>

#include "base/memory.h"
#include "base/text.h"
#include "cpu/select/selector.h"
#include "plan/split.h"

namespace lazuli::cpu {
namespace {

using loops::Statement;
using loops::Variable;

plan::Seq select_all(Selector& s, const loops::Seq& statements);

plan::Node select_copy(Selector& s, const Statement& statement) {
  constexpr int64_t kPiece = 128 << 10;
  constexpr double kBytesPerCycle = 32;
  const auto& accesses = statement.nest.accesses;
  const int64_t bytes = s.program.variables[accesses[0].variable].bytes;
  const int64_t pieces = std::max<int64_t>(ceil_div(bytes, kPiece), 1);
  s.note().bytes = 2 * static_cast<double>(bytes);
  return s.launch(plan::Copy{s.place(accesses[0]), s.place(accesses[1]), {bytes, pieces, kPiece}},
                  static_cast<double>(bytes) / kBytesPerCycle);
}

plan::Node select_call(Selector& s, const Statement& statement) {
  plan::Call call{statement.call};
  for (const loops::Access& access : statement.nest.accesses) {
    if (!access.written) call.operands.push_back(s.place(access));
  }
  for (const int at : statement.results) {
    call.results.push_back(at < 0 ? plan::Place() : s.place(statement.nest.accesses[at]));
  }
  s.result.plan.names.back() += " " + s.graph.externs[statement.call]->name();
  return s.launch(std::move(call), 0);
}

plan::Node select_for(Selector& s, const Statement& statement, bool is_launch) {
  const loops::Scope& scope = *statement.scope;
  const int64_t times = s.times;
  s.times *= ceil_div(scope.turns.span.size, scope.turns.block);
  s.fors.push_back(&scope);
  plan::For loop{scope.turns, {}, select_all(s, statement.body)};
  s.fors.pop_back();
  s.times = times;
  if (scope.hull_of >= 0) {
    const auto& bounds = statement.nest.accesses;
    const auto step = [&](int i) { return bounds[i].strides[0] * bounds[i].element_bytes(); };
    loop.hull = {s.place(bounds[0]),
                 s.place(bounds[1]),
                 {.moves = {{plan::extent_at(scope.hull_of), 1}}},
                 step(0),
                 step(1)};
  }
  if (is_launch) s.note().flops = scope.flops;
  plan::Node node =
      is_launch ? s.launch(std::move(loop), scope.cycles) : plan::Node{std::move(loop)};
  if (!s.fors.empty() || s.hoisted.empty()) return node;
  s.hoisted.push_back(std::move(node));
  return {std::exchange(s.hoisted, {})};
}

plan::Node select_if(Selector& s, const Statement& statement) {
  const loops::Access& flags = statement.nest.accesses[0];
  plan::If choice{s.place(flags), s.program.variables[flags.variable].bytes,
                  select_all(s, statement.body)};
  const bool was_unusual = std::exchange(s.is_unusual, true);
  choice.otherwise = select_all(s, statement.otherwise);
  s.is_unusual = was_unusual;
  return {std::move(choice)};
}

plan::Node select_one(Selector& s, const Statement& statement, bool is_launch) {
  switch (statement.kind) {
    case Statement::Loop: return select_loop(s, statement);
    case Statement::Gemm: return select_gemm(s, statement);
    case Statement::Attend: return select_attention(s, statement);
    case Statement::Encode: return select_encode(s, statement);
    case Statement::Copy: return select_copy(s, statement);
    case Statement::Call: return select_call(s, statement);
    case Statement::Check: return s.launch(plan::Check{s.place(statement.nest.accesses[0])}, 0);
    case Statement::Par: return {plan::Par{select_all(s, statement.body)}};
    case Statement::For: return select_for(s, statement, is_launch);
    case Statement::If: return select_if(s, statement);
    default:
      return {plan::Alloc{statement.scope->bytes, statement.scope->zeroed_bytes,
                          select_all(s, statement.body)}};
  }
}

plan::Seq select_all(Selector& s, const loops::Seq& statements) {
  plan::Seq nodes;
  memory::reserve(nodes, statements.size());
  for (const Statement& statement : statements) {
    const auto& accesses = statement.nest.accesses;
    // The memory plan has made such a copy unnecessary.
    if (statement.kind == Statement::Copy && s.place(accesses[0]) == s.place(accesses[1])) continue;
    if (s.fors.empty()) s.spare_bytes = 0;
    const bool is_launch = !s.in_task() && statement.is_launch();
    if (is_launch) {
      s.result.plan.names.push_back(describe(statement));
      s.result.notes.push_back({statement.nest.origins});
    }
    nodes.push_back(select_one(s, statement, is_launch));
    if (!is_launch) continue;
    if (!s.fors.empty())
      s.result.plan.names.back() += str(", in ", s.times, " ", s.fors.back()->name);
    s.note().flops *= static_cast<double>(s.times);
    s.note().bytes *= static_cast<double>(s.times);
    s.note().kernels = s.result.plan.kernels = length(s.result.kernels.entries());
  }
  return nodes;
}

// So far a weight has been marked if it holds all of its input.
void find_replacements(Selector& s) {
  plan::Plan& plan = s.result.plan;
  if (plan.weights.empty()) return;
  Words uses(plan.inputs);
  for (const Statement& statement : s.program.body) {
    statement.for_each_use([&](int variable, bool /*written*/) {
      const Variable& used = s.program.variables[variable];
      if (used.home == Variable::Input) ++uses[used.position];
    });
  }
  for (int i = 0; i < length(plan.weights); ++i) {
    if (plan.weights[i].form != plan::Weight::Panels) continue;
    plan.weights[i].replaces_input &= uses[plan.weights[i].place.index] == s.weight_readers[i];
    s.result.streamed.erase(plan.weights[i].place.index);
  }
}

}  // namespace

plan::Place Selector::place(const loops::Access& access) const {
  using plan::Place;
  Place at;
  if (access.variable < 0) {
    at.base = std::array{Place::Number, Place::Params, Place::Own, Place::Own,
                         Place::Scratch}[loops::kCounter - access.variable];
  } else if (const Variable& v = program.variables[access.variable]; v.home == Variable::Part) {
    at = place(program.parts[v.position]);
  } else if (v.home == Variable::Arena) {
    at = {Place::Arena, 0, v.position};
  } else {
    at = {v.home == Variable::Input ? Place::Input : Place::Output,
          static_cast<int32_t>(v.position)};
  }
  const int64_t bytes = access.element_bytes();
  at.offset += access.offset * bytes;
  for (const auto& [counter, stride] : access.moves) at.moves.push_back({counter, stride * bytes});
  at.period = access.period * bytes;
  return at;
}

Selection select(const ir::Graph& graph, const loops::Program& program, const Target& target) {
  Selection result{{.inputs = graph.num_inputs,
                    .outputs = length(graph.outputs),
                    .arena_bytes = program.arena_bytes}};
  Selector s{graph, program, target, result};
  for (const Variable& variable : program.variables)
    s.input_bytes += variable.home == Variable::Input ? variable.bytes : 0;
  result.plan.body = select_all(s, program.body);
  find_replacements(s);
  plan::split(result.plan, target.threads);
  return result;
}

}  // namespace lazuli::cpu
