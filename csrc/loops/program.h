// What a graph becomes before any kernel is chosen: statements that read and write variables.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "ir/coding.h"
#include "loops/nest.h"

namespace lazuli::loops {

// Holds one value. Which variables share memory is decided last, by plan_memory.
struct Variable {
  enum Home : uint8_t { Nowhere, Arena, Input, Output };
  int64_t bytes = 0;
  Home home = Nowhere;
  int64_t position = 0;   // The offset in the arena, or the number of the input or output.
  bool constant = false;  // An input that is likely to hold the same data at the next run.
};

// c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].
// Each of the four may be several axes, except for the columns.
struct Product {
  Nest operands;  // accesses[0] is a, accesses[1] is b
  // If not 0, b is a 3x3 filter that stands for its Winograd transform with this output tile. The
  // first batch axis then counts the transform's points, and `taps` are the filter's two strides.
  int winograd_tile = 0;
  std::array<int64_t, 2> taps{};
  bool paired = false;  // Each 32-bit element of a and b is two bf16.
  // With groups, the last axis of the depth goes through the words of one of b, and a stays put.
  ir::Coding coding = ir::Coding::None;
};

// Steps that run on one block of rows and columns after another. Their nests all have the same
// axes: the batches, the rows, the columns and one more. One that a step lacks has extent 1. The
// last three have the roles of a product's, which in a loop mean its rows, vectors and reduction.
struct Region {
  struct Step {
    enum When : uint8_t {
      First,       // for a block of rows, before its columns; its scratch memory starts as zeros
      Each,        // for each block of columns
      OnDiagonal,  // the same, but only for columns after the block's first row
      Last,
    };
    When when;
    Nest nest;
    Small<Access, 2> factors;  // Of a product, whose sums `nest` reads from kAccumulator.
  };
  std::string name;
  Dims batches;
  int independent = 0;  // The batch axes after these run in order, on one thread.
  int dealing = 0;      // The blocks of rows are dealt out along this batch axis.
  int64_t rows = 0, columns = 0, row_block = 0, column_block = 0;
  bool triangular = false;  // No row needs a column after its own number.
  Small<Access, 2> bounds;  // If given, the first column that each row needs, and the end.
  std::vector<Step> steps;
  int64_t zeroed_bytes = 0, scratch_bytes = 0;
};

// Lets data choose between two ways to compute a value.
struct Guard {
  int variable = -1;   // Of flags. If -1, the statement always runs.
  bool if_any = true;  // Whether it runs if any flag is set, or if none is.

  bool operator==(const Guard&) const = default;
};

struct Statement {
  enum Kind : uint8_t {
    Loop,      // runs `nest`
    Multiply,  // runs `product`, and `nest` on the sums, which it reads from kAccumulator
    Copy,      // copies the whole variable of accesses[0] to that of accesses[1]
    Call,      // an extern call: reads its operands, writes its results
    Check,     // fails the run if accesses[0] is true
    Blocks,    // runs `region`; `nest` only lists the variables that it reads and writes
  };
  Kind kind = Loop;
  bool sealed = false;  // Its order matters, so it joins no other, and only a scan is joined.
  Nest nest;
  std::unique_ptr<Product> product;
  std::unique_ptr<Region> region;
  int call = -1;       // The position in Graph::externs.
  Small<int> results;  // For each result of a call, the position of its access, or -1.
  Small<int> after;    // Statements that must be over before it starts, until they are scheduled.
  Guard guard;

  [[nodiscard]] bool has_code() const { return kind == Loop || kind == Multiply; }
  [[nodiscard]] bool may_fail() const { return kind == Call || kind == Check; }

  // Calls `visit(variable, written)` for each use of a variable.
  template <class Visit>
  void for_each_use(Visit visit) const {
    const auto uses = [&](const Nest& user) {
      for (const Access& access : user.accesses) {
        if (access.variable >= 0) visit(access.variable, access.written);
      }
    };
    uses(nest);
    if (product) uses(product->operands);
    if (guard.variable >= 0) visit(guard.variable, false);
  }
};

struct Program {
  struct Output {
    int variable;
    int replaces;  // The variable of the input that it overwrites, or -1.
  };
  // Statements that run `count` times in turn, each time on another band of their arrays.
  struct Bands {
    int begin, end;
    int64_t count;
  };
  std::vector<Variable> variables;
  std::vector<Statement> statements;
  std::vector<Output> outputs;
  std::vector<Bands> bands;
  int64_t arena_bytes = 0;
  int64_t fused_in_place = 0;  // Products whose epilogue overwrites an operand of its own.
};

}  // namespace lazuli::loops
