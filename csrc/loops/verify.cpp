// The rules of a finished program. It is run symbolically: each statement must find in memory the
// variables that it reads.
#include <map>

#include "base/error.h"
#include "loops/stages.h"

namespace lazuli::loops {
namespace {

class Verifier {
 public:
  explicit Verifier(const Program& program) : program_(program), intact_(program.variables.size()) {
    std::vector<bool> written(program.variables.size());
    for (const Statement& statement : program.body) {
      statement.for_each_use([&](int variable, bool writes) {
        LAZULI_ASSERT(variable < length(written));
        if (writes) written[variable] = true;
      });
    }
    for (const Program::Output& output : program.outputs) {
      if (output.replaces >= 0) written[output.replaces] = false;
    }
    for (int variable = 0; variable < length(written); ++variable) {
      const bool is_input = program.variables[variable].home == Variable::Input;
      if (is_input && !written[variable]) occupy(variable);
    }
  }

  void run(const Seq& body) {
    for (const Statement& statement : body) {
      statement_ = &statement;
      code(statement, 0);
      visit(statement);
      if (statement.is_launch()) continue;
      run(statement.body);
      // The second turn must find what the first did.
      run(statement.kind == Statement::For ? statement.body : statement.otherwise);
    }
  }

 private:
  void visit(const Statement& statement) {
    require(!statement.may_fail() || !input_overwritten_ || !program_.is_atomic,
            "nothing fails after an overwrite");
    Small<int, 8> results;
    Small<int, 16> operands;
    const auto note = [&](int variable, bool written) {
      const Variable& v = program_.variables[variable];
      require(v.home != Variable::Nowhere, "variables have homes");
      require(v.home != Variable::Arena || v.position + v.bytes <= program_.arena_bytes,
              "variables lie in the arena");
      if (v.home == Variable::Part) return;
      if (written) results.push_back(variable);
      if (!written && v.bytes > 0 && !intact_[variable]) operands.push_back(variable);
    };
    statement.for_each_use(note, statement.is_launch());
    for (const int variable : operands)
      require(contains(results, variable), "what is read has been written, and not overwritten");
    for (const int variable : results) {
      input_overwritten_ |= program_.variables[variable].home == Variable::Input;
      if (!intact_[variable]) occupy(variable);
    }
  }

  void require(bool holds, const char* rule) const {
    if (!holds) internal_error("the statement ", describe(*statement_), " breaks the rule: ", rule);
  }

  // Whatever shared memory with the variable is gone.
  void occupy(int variable) {
    const Variable& v = program_.variables[variable];
    const int64_t size = v.home == Variable::Arena ? std::max<int64_t>(v.bytes, 1) : 1;
    std::map<int64_t, int>& tenants = tenants_[v.home];
    auto other = tenants.lower_bound(v.position);
    if (v.home == Variable::Arena && other != tenants.begin()) {
      const Variable& before = program_.variables[std::prev(other)->second];
      if (before.position + before.bytes > v.position) --other;
    }
    for (; other != tenants.end() && other->first < v.position + size;
         other = tenants.erase(other)) {
      intact_[other->second] = false;
    }
    tenants[v.position] = variable;
    intact_[variable] = true;
  }

  void bounds(const Nest& nest, int64_t scratch_bytes) const {
    require(nest.roles.size() == nest.extents.size(), "each axis has a role");
    for (const int64_t extent : nest.extents) require(extent > 0, "no loop is empty");
    for (const Access& access : nest.accesses) {
      require(length(access.strides) == nest.axes(), "a stride for each axis");
      if ((access.variable < 0 && access.variable != kScratch) || !access.moves.empty()) continue;
      auto [low, high] = nest.bounds(access);
      if (access.period > 0) high -= low - low % access.period;
      const int64_t bytes =
          access.variable < 0 ? scratch_bytes : program_.variables[access.variable].bytes;
      require(low >= 0 && (high + 1) * size_of(access.dtype) <= bytes, "accesses stay inside");
    }
  }

  // With that of the tasks inside it.
  void code(const Statement& statement, int64_t scratch_bytes, bool in_task = false) const {
    if (statement.kind == Statement::Alloc) scratch_bytes += statement.scope->bytes;
    for (const Statement& inner : statement.body) {
      if (in_task || statement.is_launch()) code(inner, scratch_bytes, true);
    }
    if (!statement.has_code()) return;
    const Nest& nest = statement.nest;
    bounds(nest, scratch_bytes);
    const bool is_epilogue = statement.kind == Statement::Gemm;
    if (is_epilogue) {
      const Nest& operands = statement.gemm->operands;
      bounds(operands, scratch_bytes);
      require(operands.accesses.size() == 2, "a GEMM has two operands");
      require(std::ranges::is_sorted(operands.roles, {}, &Role::kind) &&
                  std::ranges::count(operands.roles, kColumn) == 1,
              "batches, rows, depth, then one axis of columns");
      require(operands.points() == nest.points() * operands.extent_of(kDepth),
              "the epilogue covers the sums");
    }
    for (const Role role : nest.roles) {
      require(is_epilogue ? role == kRow || role == kColumn : role == kOuter || role == kReduced,
              "roles suit the kind");
    }
    for (int i = 0; i < length(nest.code); ++i) {
      const Instr& instr = nest.code[i];
      for (const int operand : instr.operands) require(operand < i, "operands come earlier");
      require(instr.access < length(nest.accesses), "accesses exist");
      if (instr.kind != Instr::Store) continue;
      const Access& to = nest.accesses[instr.access];
      require(to.written && nest.code[instr.operands[0]].dtype == to.dtype, "stores keep the type");
      for (int axis = 0; axis < nest.axes(); ++axis) {
        require(to.strides[axis] != 0 || nest.extents[axis] == 1 || nest.roles[axis] == kReduced,
                "independent points write apart");
      }
    }
  }

  const Program& program_;
  const Statement* statement_ = nullptr;
  std::vector<bool> intact_;
  std::array<std::map<int64_t, int>, 4> tenants_;  // By home, then by position.
  bool input_overwritten_ = false;
};

}  // namespace

void verify(const Program& program) { Verifier(program).run(program.body); }

}  // namespace lazuli::loops
