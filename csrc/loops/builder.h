// The tools with which a graph's primitives become statements.
#pragma once

#include "ir/value.h"
#include "loops/expr.h"
#include "loops/stages.h"

namespace lazuli::loops {

// Turns lazy arrays into the statements of a program.
class Builder {
 public:
  Builder(const Target& target, const Algorithms& algorithms)
      : target(target), algorithms(algorithms) {}

  // What is known of a variable while the program is built.
  struct Facts {
    bool shared = false;  // Several users read it, so it will be in memory whatever is fused.
    int writers = 0;
    int maker = -1;  // The statement that is likely to write it once statements have been fused.
  };

  const Target& target;
  const Algorithms& algorithms;
  Program program;
  std::vector<Facts> facts;
  // These two apply to each statement that is added.
  int32_t origin = -1;
  Guard guard;

  int new_variable(int64_t bytes);
  Variable& variable_of(const Expr& stored) {
    return program.variables[stored.accesses[0].variable];
  }
  [[nodiscard]] bool is_weight(const Expr& e) const {
    return e.is_stored() && e.accesses[0].variable >= 0 &&
           program.variables[e.accesses[0].variable].constant;
  }
  // A new variable with its dimensions in this order, outermost first.
  Expr allocate(DType dtype, const Dims& shape, DimsRef dim_order);

  void emit(Statement statement);
  void store(Expr destination, Expr value, bool sealed = false);

  // Each of these computes an array into memory, unless it is there in the wanted form already.
  void realize(Expr& e);
  void realize_whole(Expr& e);
  void realize_row_major(Expr& e);
  // This one always does.
  void copy(Expr& e, DimsRef dim_order);

  // Views that cannot fail, because they compute the array first if they have to.
  void reshape(Expr& e, const Dims& shape);
  void broadcast(Expr& e, const Dims& shape);
  void slice(Expr& e, const ir::Box& box);
  void narrow(Expr& e, int64_t dim, int64_t start, int64_t size);
  void window(Expr& e, int64_t dim, int64_t size, int64_t step, int64_t dilation);

  // Adds `other`, broadcast, to the code of `into`, and returns the position of its value.
  int merge(Expr& into, Expr other);
  Expr apply(Op op, DType dtype, std::span<Expr> operands);
};

// reduce.cpp. `shape` is the operand's, with 1 for each reduced dimension.
Expr reduce(Builder& b, Expr x, Op combine, const Dims& shape);
Expr scan(Builder& b, Expr x, Op combine, int64_t dim);

// assemble.cpp: arrays that are written in pieces. `dim_order` may be empty, for no preference.
Expr pad(Builder& b, Expr x, const Expr& fill, const Dims& before, const Dims& shape,
         Dims dim_order);
Expr concat(Builder& b, std::span<Expr> parts, int64_t dim, const Dims& shape, Dims dim_order);
Expr update(Builder& b, Expr base, Expr value, const ir::Box& box, Dims dim_order);
Expr gather(Builder& b, Expr x, std::span<Expr> indices, DimsRef follows, const Dims& shape);
Expr scatter(Builder& b, Expr base, Expr updates, std::span<Expr> indices, DimsRef follows,
             Op combine, const Dims& dim_order);

// multiply.cpp
struct ProductHints {
  bool batch_inside_rows = false;  // The result's layout.
  bool left_is_windows = false;
  int winograd_tile = 0;
  std::array<int64_t, 2> taps{};
};
Expr multiply(Builder& b, Expr left, Expr right, int batch_dims, int summed_dims,
              const ProductHints& hints = {});
// Whether vectors multiply such a product of bf16 in pairs, if its left operand lies along the sum.
bool vectors_pair_up(const Builder& b, const Expr& right, int64_t rows, int64_t columns,
                     int64_t depth);
Expr multiply_coded(Builder& b, Expr left, Expr right, ir::Coding coding);

// attend.cpp. Results that are not `wanted` may be left empty.
std::array<Expr, 3> attend(Builder& b, const ir::Node& node, std::span<Expr> operands,
                           std::array<bool, 3> wanted);

}  // namespace lazuli::loops
