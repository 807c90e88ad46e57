// Turns each statement into a launch.
#include "base/memory.h"
#include "base/text.h"
#include "cpu/select/selector.h"

namespace lazuli::cpu {
namespace {

using loops::Statement;
using loops::Variable;

static_assert(loops::kBand == plan::Place::Move::kBand);

void select_copy(Selector& s, const Statement& statement) {
  constexpr int64_t kPiece = 128 << 10;
  constexpr double kBytesPerCycle = 32;
  const auto& accesses = statement.nest.accesses;
  const int64_t bytes = s.program.variables[accesses[0].variable].bytes;
  const int64_t pieces = std::max<int64_t>(ceil_div(bytes, kPiece), 1);
  s.launch().work = plan::Copy{s.place(accesses[0]), s.place(accesses[1]), {bytes, pieces, kPiece}};
  s.launch().threads = threads_for(static_cast<double>(bytes) / kBytesPerCycle, s.target);
  s.note().bytes = 2 * static_cast<double>(bytes);
}

void select_call(Selector& s, const Statement& statement, const ir::Graph& graph) {
  plan::Call call{statement.call};
  for (const loops::Access& access : statement.nest.accesses) {
    if (!access.written) call.operands.push_back(s.place(access));
  }
  for (const int at : statement.results) {
    call.results.push_back(at < 0 ? plan::Place() : s.place(statement.nest.accesses[at]));
  }
  s.launch().work = std::move(call);
  s.launch().name += " " + graph.externs[statement.call]->name();
}

// So far a weight has been marked if it holds all of its input.
void find_replacements(const loops::Program& program, plan::Plan& plan) {
  if (plan.weights.empty()) return;
  std::vector<int64_t> uses(plan.inputs);
  for (const Statement& statement : program.statements) {
    statement.for_each_use([&](int variable, bool /*written*/) {
      const Variable& used = program.variables[variable];
      if (used.home == Variable::Input) ++uses[used.position];
    });
  }
  for (plan::Weight& weight : plan.weights)
    weight.replaces_input &= uses[weight.place.index] == weight.uses;
}

}  // namespace

plan::Place Selector::place(const loops::Access& access) const {
  const int64_t bytes = access.element_bytes();
  plan::Place result{.offset = access.offset * bytes};
  for (const auto& [param, stride] : access.moves) result.moves.push_back({param, stride * bytes});
  if (access.variable == loops::kParams) result.base = plan::Place::Params;
  if (access.variable < 0) return result;
  const Variable& variable = program.variables[access.variable];
  if (variable.home == Variable::Arena) {
    result.base = plan::Place::Arena;
    result.offset += variable.position;
  } else {
    result.base = variable.home == Variable::Input ? plan::Place::Input : plan::Place::Output;
    result.index = static_cast<int32_t>(variable.position);
  }
  return result;
}

Selection select(const ir::Graph& graph, const loops::Program& program, const Target& target) {
  Selection result{{.inputs = graph.num_inputs,
                    .outputs = length(graph.outputs),
                    .arena_bytes = program.arena_bytes}};
  memory::reserve(result.plan.launches, program.statements.size());
  Selector s{program, target, result};
  for (const Variable& variable : program.variables)
    s.input_bytes += variable.home == Variable::Input ? variable.bytes : 0;
  std::vector<const Statement*> launched;
  auto bands = program.bands.begin();
  for (const Statement& statement : program.statements) {
    if (bands != program.bands.end() && bands->begin == &statement - program.statements.data()) {
      const int first = length(result.plan.launches);
      result.plan.bands.push_back({first, first + bands->end - bands->begin, bands->count});
      ++bands;
    }
    const auto& accesses = statement.nest.accesses;
    // The memory plan has made such a copy unnecessary.
    if (statement.kind == Statement::Copy && s.place(accesses[0]) == s.place(accesses[1])) continue;
    result.plan.launches.push_back({describe(statement)});
    launched.push_back(&statement);
    result.notes.push_back({statement.nest.origins});
    switch (statement.kind) {
      case Statement::Loop: select_sweep(s, statement); break;
      case Statement::Multiply: select_product(s, statement); break;
      case Statement::Blocks: select_region(s, *statement.region); break;
      case Statement::Copy: select_copy(s, statement); break;
      case Statement::Call: select_call(s, statement, graph); break;
      case Statement::Check: s.launch().work = plan::Check{s.place(accesses[0])}; break;
    }
    if (const auto [flags, if_any] = statement.guard; flags >= 0) {
      s.launch().guard = {s.place({.variable = flags}), program.variables[flags].bytes, if_any};
    }
    s.note().kernels = result.plan.kernels = length(result.kernels.entries());
  }
  for (const plan::Bands& repeated : result.plan.bands) {
    for (int i = repeated.begin; i < repeated.end; ++i) {
      result.plan.launches[i].name += str(", in ", repeated.count, " bands");
      result.notes[i].flops *= static_cast<double>(repeated.count);
      result.notes[i].bytes *= static_cast<double>(repeated.count);
    }
  }
  merge_products(s, launched);
  find_replacements(program, result.plan);
  return result;
}

}  // namespace lazuli::cpu
