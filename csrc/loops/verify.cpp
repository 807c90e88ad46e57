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
    for (const Statement& statement : program.statements) {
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

  void run() {
    auto bands = program_.bands.begin();
    for (int i = 0; i < length(program_.statements); ++i) {
      visit(program_.statements[i]);
      if (bands == program_.bands.end() || bands->end != i + 1) continue;
      // The second band must find what the first did.
      for (int again = bands->begin; again <= i; ++again) visit(program_.statements[again]);
      ++bands;
    }
  }

 private:
  void visit(const Statement& statement) {
    statement_ = &statement;
    if (statement.has_code()) code(statement.nest);
    if (statement.product) product(statement.product->operands);
    if (statement.region) region(*statement.region);
    require(!statement.may_fail() || !input_overwritten_, "nothing fails after an overwrite");
    statement.for_each_use([&](int variable, bool written) {
      const Variable& v = program_.variables[variable];
      require(v.home != Variable::Nowhere, "variables have homes");
      require(v.home != Variable::Arena || v.position + v.bytes <= program_.arena_bytes,
              "variables lie in the arena");
      require(written || v.bytes == 0 || intact_[variable] || writes(statement, variable),
              "what is read has been written, and not overwritten");
    });
    statement.for_each_use([&](int variable, bool written) {
      if (!written) return;
      input_overwritten_ |= program_.variables[variable].home == Variable::Input;
      occupy(variable);
    });
  }

  void require(bool holds, const char* rule) const {
    if (holds) return;
    internal_error("statement ", statement_ - program_.statements.data(), ", ",
                   describe(*statement_), ", breaks the rule: ", rule);
  }

  static bool writes(const Statement& statement, int variable) {
    return std::ranges::any_of(statement.nest.accesses, [&](const Access& access) {
      return access.written && access.variable == variable;
    });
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

  void bounds(const Nest& nest) const {
    require(nest.roles.size() == nest.extents.size(), "each axis has a role");
    for (const int64_t extent : nest.extents) require(extent > 0, "no loop is empty");
    for (const Access& access : nest.accesses) {
      require(length(access.strides) == nest.axes(), "a stride for each axis");
      if (access.variable < 0 || !access.moves.empty()) continue;
      int64_t low = access.offset;
      int64_t high = access.offset;
      for (int axis = 0; axis < nest.axes(); ++axis) {
        (access.strides[axis] < 0 ? low : high) += (nest.extents[axis] - 1) * access.strides[axis];
      }
      const int64_t bytes = program_.variables[access.variable].bytes;
      require(low >= 0 && (high + 1) * size_of(access.dtype) <= bytes, "accesses stay inside");
    }
  }

  void code(const Nest& nest) const {
    bounds(nest);
    const bool is_epilogue = statement_->kind == Statement::Multiply;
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

  void product(const Nest& operands) const {
    bounds(operands);
    require(operands.accesses.size() == 2, "a product has two operands");
    require(std::ranges::is_sorted(operands.roles, {}, &Role::kind) &&
                std::ranges::count(operands.roles, kColumn) == 1,
            "batches, rows, depth, then one axis of columns");
    require(operands.points() == statement_->nest.points() * operands.extent_of(kDepth),
            "the epilogue covers the sums");
  }

  void region(const Region& region) const {
    const int rows = length(region.batches);
    for (const Region::Step& step : region.steps) {
      Nest nest = step.nest;
      nest.accesses.append(step.factors);
      require(nest.axes() == rows + 3, "a region's steps have its axes");
      bounds(nest);
      nest.extents[rows] = std::min(nest.extents[rows], region.row_block);
      nest.extents[rows + 1] = std::min(nest.extents[rows + 1], region.column_block);
      for (const Access& access : nest.accesses) {
        const int64_t end = access.offset + span_of(nest.extents, access.strides);
        require(access.variable != kScratch || end * size_of(access.dtype) <= region.scratch_bytes,
                "a block stays in its scratch memory");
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

void verify(const Program& program) { Verifier(program).run(); }

}  // namespace lazuli::loops
