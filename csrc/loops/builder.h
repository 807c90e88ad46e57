// The tools with which a graph's primitives become statements.
#pragma once

#include "ir/value.h"
#include "loops/expr.h"
#include "loops/stages.h"
#include "loops/tuning.h"

namespace lazuli::loops {

// Turns lazy arrays into the statements of a program.
class Builder {
 public:
  explicit Builder(const Target& target) : target(target) {}

  // What is known of a variable while the program is built.
  struct Facts {
    bool shared = false;  // Several users read it, so it will be in memory whatever is fused.
    int writers = 0;
    // The statement that is likely to write it once statements have been fused, counted as they are
    // emitted, and whether that is a GEMM.
    std::pair<int, bool> maker{-1, false};
    bool invariant = false;  // Every turn of the For that is being built reads it as a weight.
  };

  const Target& target;
  Program program;
  std::vector<Facts> facts;
  int32_t origin = -1;  // Of each statement that is added.
  int depth = 0;        // The Fors around it.

  int new_variable(int64_t bytes);
  Variable& variable_of(const Expr& stored) {
    return program.variables[stored.accesses[0].variable];
  }
  [[nodiscard]] bool is_weight(const Expr& e) const {
    return e.is_stored() && e.accesses[0].variable >= 0 &&
           (program.variables[e.accesses[0].variable].constant ||
            facts[e.accesses[0].variable].invariant);
  }
  // A new variable with its dimensions in this order, outermost first.
  Expr allocate(DType dtype, const Dims& shape, DimsRef dim_order);

  void emit(Statement statement);
  // The statements that `build` emits.
  Seq gather_statements(llvm::function_ref<void()> build);
  // Emits a For of `count` turns. `uses` are the variables whose parts its body works on.
  void repeat(int64_t count, const char* name, llvm::function_ref<void()> build, Nest uses = {});

  // Computes a result by `usual`, which stores it, if no flag in that variable is set; and by
  // `otherwise` if one is.
  Expr either(int flags, llvm::function_ref<Expr()> usual, llvm::function_ref<Expr()> otherwise);

  // A range of a dimension, which moves on by its size with the For at `depth`, unless that is -1.
  struct Slab {
    int64_t start, size;
    int depth = -1;
  };
  // Builds a For over the whole slabs in [begin, end), and then what is left.
  void for_slabs(int64_t begin, int64_t end, int64_t size, const char* name,
                 llvm::function_ref<void(Slab)> build);
  // The part that starts `scale` times as far in as the slab does, plus `shift`.
  void narrow(Expr& e, int64_t dim, Slab slab, int64_t size, int64_t scale = 1, int64_t shift = 0);
  void store(Expr destination, Expr value, bool ordered = false);
  // Vectors are wasted on a short innermost axis, such as the channels of a group. If only small
  // operands keep it from merging with the axis before it, this spreads them over both.
  [[nodiscard]] bool spread_over_short_axis(Nest& nest, int axis);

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
  template <class... Operands>
  Expr compute(Op op, DType dtype, Operands... operands) {
    std::array all{std::move(operands)...};
    return apply(op, dtype, all);
  }

 private:
  int emitted_ = 0;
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
struct GemmHints {
  bool batch_inside_rows = false;  // The result's layout.
  bool left_is_windows = false;
  bool in_pairs = false;  // The operands are I32, and each holds two 16-bit integers.
  int winograd_tile = 0;
  std::array<int64_t, 2> taps{};
};
Expr multiply(Builder& b, Expr left, Expr right, int batch_dims, int summed_dims,
              const GemmHints& hints = {});
Expr encode(Builder& b, Expr x, ir::Coding coding);
Expr multiply_coded(Builder& b, Expr left, Expr right, ir::Coding coding, int64_t block_words);
// multiply_loosely.cpp: two F32 matrices, as true as TF32 or more.
Expr multiply_loosely(Builder& b, Expr left, Expr right);

// convolve.cpp. An input with its padding, and its Winograd transform, for all that convolve it.
struct ConvInput {
  std::optional<Expr> padded;
  std::optional<Expr> tiled;  // The part of that which whole tiles read.
  std::optional<Expr> transformed;
  int tile = 0;
  Dims positions;
  int uneven = -1;  // The variable that flags the tiles for which the transform is not accurate.
};
// `other` is the filter; or for a filter's gradient, that of the result.
Expr convolve(Builder& b, const ir::Node& node, Expr x, Expr other, ConvInput& input);

// groups.cpp
Expr multiply_groups(Builder& b, const ir::Node& node, std::span<Expr> operands);

// attend.cpp. Results that are not `wanted` may be left empty.
std::array<Expr, 3> attend(Builder& b, const ir::Node& node, std::span<Expr> operands,
                           std::array<bool, 3> wanted);
// attend_few.cpp
std::array<Expr, 3> attend_few(Builder& b, const ir::Node& node, std::span<Expr> operands);

}  // namespace lazuli::loops
