// From a graph to a program, one function a stage.
#pragma once

#include <string>

#include "ir/graph.h"
#include "loops/program.h"
#include "loops/target.h"

namespace lazuli::loops {

// A 3x3 convolution of fp32, with one group and no stride or dilation.
struct WinogradCandidate {
  int64_t images, height, width, channels, filters;
  bool constant_filter;
  bool is_filter_grad = false;
};

struct WinogradChoice {
  int tile = 0;                     // The side of the output tile, or 0 for a direct convolution.
  bool product_transforms = false;  // The product takes the filter as it is.
};

struct ProductSize {
  int64_t batches, rows, depth, columns;
  DType dtype;
  int64_t a_step = 0, b_step = 0;  // The bytes that each operand moves by, along the sum.
  int64_t even_depth = 0;          // The steps of the sum between jumps.
  int64_t batches_sharing_a = 1;
  bool a_overlaps = false;  // Its rows are windows, which share elements.
};

// The choices that shape a program, but depend on how a processor runs its kernels.
class Algorithms {
 public:
  virtual ~Algorithms() = default;
  [[nodiscard]] virtual WinogradChoice winograd(const WinogradCandidate& convolution) const = 0;
  // Into how many products a deep one is cut, whose results are then added.
  [[nodiscard]] virtual int64_t depth_parts(const ProductSize& size) const = 0;
  // Whether the left operand is first copied, so that it lies along the sum.
  [[nodiscard]] virtual bool copies_left(const ProductSize& size) const = 0;
};

// Chooses layouts, and which values are stored. Each statement follows those that it reads from.
Program build(const ir::Graph& graph, const Target& target, const Algorithms& algorithms);

// Joins statements, drops the stores that nothing reads any more, and fills in Statement::after.
void fuse(Program& program, const Target& target);

// Orders the statements, so that as many values as possible can be written over their predecessors.
void schedule(Program& program);

// Lets chains of statements that pass on large arrays run a band at a time.
void cut_into_bands(Program& program, const Target& target);

// Gives every variable a home. No input is overwritten before the last check or call.
void plan_memory(Program& program);

// All of the above, in order.
Program make_program(const ir::Graph& graph, const Target& target, const Algorithms& algorithms);

// Throws InternalError at the first statement of a finished program that breaks a rule.
void verify(const Program& program);

// One line: the kind, the extents and the operations.
std::string describe(const Statement& statement);
std::string to_text(const Program& program);

}  // namespace lazuli::loops
