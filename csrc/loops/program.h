// What a graph becomes before any kernel is chosen: a tree of statements that read and write
// variables. It has the nodes of a plan, and a list of statements is a Seq.
#pragma once

#include <memory>

#include "ir/coding.h"
#include "loops/few_queries.h"
#include "loops/nest.h"
#include "plan/plan.h"

namespace lazuli::loops {

// Holds one value. Which variables share memory is decided last, by plan_memory.
struct Variable {
  // A Part is what one turn of a For sees of another variable, which that For lists as its own use.
  enum Home : uint8_t { Nowhere, Arena, Input, Output, Part };
  int64_t bytes = 0;
  Home home = Nowhere;
  int64_t position = 0;   // The offset in the arena, or the number of the input, output or part.
  bool constant = false;  // An input that is likely to hold the same data at the next run.
};

// c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].
// Each of the four may be several axes, except for the columns.
struct Gemm {
  Nest operands;  // accesses[0] is a, accesses[1] is b
  // If not 0, b is a 3x3 filter that stands for its Winograd transform with this output tile. The
  // first batch axis then counts the transform's points, and `taps` are the filter's two strides.
  int winograd_tile = 0;
  std::array<int64_t, 2> taps{};
  bool paired = false;  // Each 32-bit element of a and b is two bf16, or if I32, two I16.
  // With groups, the last axis of the depth goes through the words of one of b, and a stays put.
  ir::Coding coding = ir::Coding::None;
  int64_t block_words = 0;    // Of b, in a block of the coding; 0 if it has none.
  bool is_invariant = false;  // b is ready before the outermost For around, and is packed there.

  [[nodiscard]] double flops() const {
    const auto steps = 2 * static_cast<double>(operands.points());
    if (coding == ir::Coding::None) return paired ? 2 * steps : steps;
    // A group's first word is its header.
    const auto words = static_cast<double>(operands.extents[operands.axes() - 2]);
    return steps * static_cast<double>(4 * left_words_per_word(coding)) *
           (has_groups(coding) ? (words - 1) / words : 1);
  }
};

// What a For or an Alloc has besides its body.
struct Scope {
  plan::Turns turns;
  std::string name;              // Of a launch; or of a serial For's turns, in the plural.
  double flops = 0, cycles = 0;  // Of a launch.
  int64_t bytes = 0, zeroed_bytes = 0;
  // If not -1, the statement's two accesses give a range for each row of the For at this depth, and
  // the turns keep to their hull.
  int hull_of = -1;
};

struct Statement;
using Seq = std::vector<Statement>;

struct Statement {
  enum Kind : uint8_t {
    Loop,    // runs `nest`
    Gemm,    // runs `gemm`, and `nest` on the sums, which it reads from kAccumulator
    Attend,  // runs `attention`
    Encode,  // makes an ir::LeftGroup in accesses[1] of each row of accesses[0]
    Copy,    // copies the whole variable of accesses[0] to that of accesses[1]
    Call,    // an extern call: reads its operands, writes its results
    Check,   // fails the run if accesses[0] is true
    Par,     // runs the statements of `body` in any order
    For,     // runs `body` for each turn
    If,      // runs `body` if no flag in the variable of accesses[0] is set, or else `otherwise`
    Alloc,   // gives `body` the memory of kScratch
  };
  Kind kind = Loop;
  // It runs as it is written, after all that has written its results, and joins no other statement.
  // Only a scan is joined.
  bool ordered = false;
  ir::Coding coding = ir::Coding::None;  // Of an Encode.
  Nest nest;
  std::unique_ptr<loops::Gemm> gemm;
  std::unique_ptr<FewQueries> attention;
  std::unique_ptr<Scope> scope;
  Seq body, otherwise;
  plan::Window window;  // In a task, a leaf has one axis for each of these.
  int call = -1;        // The position in Graph::externs.
  Small<int> results;   // For each result of a call, the position of its access, or -1.
  Small<int> after;     // Siblings that must be over before it starts, until they are scheduled.

  [[nodiscard]] bool has_code() const { return kind == Loop || kind == Gemm; }
  [[nodiscard]] bool may_fail() const { return kind == Call || kind == Check; }
  // A leaf, or a parallel For. The stages leave the inside of that as it was built.
  [[nodiscard]] bool is_launch() const {
    return kind < Par || (kind == For && scope->turns.parallel);
  }

  // Calls `visit(variable, written)` for each use of a variable, with or without those in bodies.
  template <class Visit>
  void for_each_use(const Visit& visit, bool descends = true) const {
    const auto uses = [&](const Nest& user) {
      for (const Access& access : user.accesses) {
        if (access.variable >= 0) visit(access.variable, access.written);
      }
    };
    uses(nest);
    if (gemm) uses(gemm->operands);
    if (!descends) return;
    for (const Statement& inner : body) inner.for_each_use(visit);
    for (const Statement& inner : otherwise) inner.for_each_use(visit);
  }

  // Calls `visit` with each body that the stages work on.
  void for_each_body(const auto& visit) {
    if (is_launch()) return;
    visit(body);
    visit(otherwise);
  }
};

// A For or an Alloc.
inline Statement scoped(Statement::Kind kind, Scope scope, Seq body = {}) {
  return {.kind = kind,
          .ordered = true,
          .scope = std::make_unique<Scope>(std::move(scope)),
          .body = std::move(body)};
}
inline Statement scoped(Statement::Kind kind, Scope scope, Statement inner) {
  Statement outer = scoped(kind, std::move(scope));
  outer.body.push_back(std::move(inner));
  return outer;
}

struct Program {
  struct Output {
    int variable;
    int replaces;  // The variable of the input that it overwrites, or -1.
  };
  std::vector<Variable> variables;
  std::vector<Access> parts;  // Where each Part starts.
  Seq body;
  std::vector<Output> outputs;
  bool is_atomic = true;  // A run that fails has overwritten no input.
  int64_t arena_bytes = 0;
  int64_t fused_in_place = 0;  // GEMMs whose epilogue overwrites an operand of its own.
};

}  // namespace lazuli::loops
