#pragma once

#include "lower/params.h"

namespace lazuli::lower {

// Where a view starts in its storage, in elements: a known number, or a param of the trace.
struct Offset {
  int64_t known = 0;
  int param = -1;

  bool operator==(const Offset&) const = default;
};

// The contents of a storage at one point of a trace. A read recovers slices, permutations and
// broadcasts from the view's strides; a write makes new contents.
class Storage {
 public:
  // Without an input, the storage starts out as zeros.
  Storage(ir::Graph& graph, Params& params, const trace::Slot& slot, int input)
      : graph_(&graph), params_(&params), slot_(slot), input_(input) {}

  ir::Value read(const trace::Layout& view, Offset offset);
  void write(const trace::Layout& view, Offset offset, ir::Value value);
  // An array of any shape and type that has the storage's bytes in row-major order.
  ir::Value contents(ir::DType preferred = ir::DType::U8);

 private:
  ir::Value elements(ir::DType dtype);
  Offset settle(Offset offset);
  bool scatter_in_place(const trace::Layout& view, Offset offset, ir::Value value);

  ir::Graph* graph_;
  Params* params_;
  trace::Slot slot_;
  int input_;
  ir::Value contents_;
  // Most reads are of the view that was last written or read.
  struct Recent {
    const trace::Layout* view = nullptr;
    Offset offset;
    ir::Value value;
  } recent_;
};

// The order of a layout's dimensions in memory, outermost first, disturbed by no size-1 dimension.
Dims memory_order(const trace::Layout& layout);

}  // namespace lazuli::lower
