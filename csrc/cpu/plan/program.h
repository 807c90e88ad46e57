#pragma once

#include <memory>

#include "cpu/plan/nest.h"
#include "cpu/target.h"
#include "ir/graph.h"

// What the planner makes of a graph: steps that read and write buffers.
namespace lazuli::cpu {

// Holds one value. Which buffers share memory is decided last, by plan_memory.
struct Buffer {
  enum Home : uint8_t { Nowhere, Arena, Input, Output };
  int64_t bytes = 0;
  Home home = Nowhere;
  int64_t position = 0;   // The offset in the arena, or the number of the input or output.
  bool constant = false;  // An input that is likely to hold the same data at the next run.
  bool shared = false;    // Several users read it, so it will be in memory whatever is fused.
  Small<int, 2> writers;
  int last_reader = -1;
};

// Tags of the axes of a Loop step.
constexpr int64_t kOuter = 0;
constexpr int64_t kReduced = 1;
// Tags of the axes of a product, in their order. An epilogue has only kRow and kColumn.
constexpr int64_t kBatch = 0;
constexpr int64_t kRow = 1;
constexpr int64_t kDepth = 2;
constexpr int64_t kColumn = 3;

// c[batch, row, column] = the sum over depth of a[batch, row, depth] * b[batch, depth, column].
// Each of the four may be several axes, except for the columns.
struct Product {
  Nest operands;  // accesses[0] is a, accesses[1] is b
  // If not 0, b is a 3x3 filter that stands for its Winograd transform with this output tile. The
  // first batch axis then counts the transform's points, and `taps` are the filter's two strides.
  int winograd_tile = 0;
  std::array<int64_t, 2> taps{};
  bool paired = false;  // Each 32-bit element of a and b is two bf16.
};

struct Step {
  enum Kind : uint8_t {
    Loop,      // runs `nest`
    Multiply,  // runs `product`, and `nest` on the sums, which it reads from kAccumulator
    Copy,      // copies the whole buffer of accesses[0] to that of accesses[1]
    Call,      // an extern call: reads its operands, writes its results
    Check,     // fails the run if accesses[0] is true
  };
  Kind kind = Loop;
  bool sealed = false;  // Its order of iteration or of writing matters, so nothing fuses with it.
  Nest nest;
  std::unique_ptr<Product> product;
  std::shared_ptr<const ir::ExternCall> call;
  Small<int> results;  // For each result of a call, the position of its access, or -1.
  Small<int> after;    // Steps that must be over before it starts.

  template <class Visit>
  void for_each_access(Visit visit) const {
    for (const Access& access : nest.accesses) visit(access);
    if (!product) return;
    for (const Access& access : product->operands.accesses) visit(access);
  }
};

struct Program {
  struct Output {
    int buffer;
    int replaces;  // The buffer of the input that it overwrites, or -1.
  };
  std::vector<Buffer> buffers;
  std::vector<Step> steps;
  std::vector<Output> outputs;
  int64_t arena_bytes = 0;
  int64_t fused_in_place = 0;  // Products whose epilogue overwrites an operand of its own.
};

struct Options {
  const Target& target;
  bool winograd = true;
};

// Chooses layouts and fuses. Steps come out in no particular order.
Program plan_steps(const ir::Graph& graph, const Options& options);

// Orders the steps, so that as many values as possible can be written over their predecessors.
void schedule(Program& program);

// Gives every buffer a home. No input is overwritten before the last check or call.
void plan_memory(Program& program);

// The axis of a Loop step that vectors run along, or -1, and the cycles it is expected to take.
struct Vectorization {
  int axis = -1;
  double cost = 0;
};
Vectorization vectorize(const Nest& nest, const Target& target);

std::string describe(const Step& step);

}  // namespace lazuli::cpu
