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
  // Without an input, the storage starts out as zeros. Where the graph `has_mesh`, a view's
  // dimensions are kept apart, since any of them may be sharded.
  Storage(ir::Graph& graph, Params& params, const trace::Slot& slot, int input, bool has_mesh)
      : graph_(&graph), params_(&params), slot_(slot), input_(input), has_mesh_(has_mesh) {}

  ir::Value read(const trace::Layout& view, Offset offset);
  void write(const trace::Layout& view, Offset offset, ir::Value value);
  // An array of any shape and type that has the storage's bytes in row-major order.
  ir::Value contents(ir::DType preferred = ir::DType::U8);
  // Spreads all of it so that this view is as `wanted` says.
  void shard(const trace::Layout& view, const ir::Sharding& wanted);
  // For a new storage that is a copy of another's view. XLA would not choose an uneven sharding.
  void inherit_sharding(const trace::Layout& view, const Storage& model,
                        const trace::Layout& its_view);
  // Whether it is no input, and this view is all of it.
  [[nodiscard]] bool is_made_as(const trace::Layout& view) const {
    return input_ < 0 && view.numel() * view.item_bytes() == slot_.bytes;
  }
  [[nodiscard]] const ir::Sharding* sharding() const { return slot_.sharding; }

 private:
  ir::Value elements(ir::DType dtype);
  Offset settle(Offset offset);
  bool scatter_in_place(const trace::Layout& view, Offset offset, ir::Value value);

  ir::Graph* graph_;
  Params* params_;
  trace::Slot slot_;
  int input_;
  bool has_mesh_;
  ir::Value contents_;
  // Most reads are of the view that was last written or read.
  struct Recent {
    const trace::Layout* view = nullptr;
    Offset offset;
    ir::Value value;
  } recent_;
};

// Tells XLA's partitioner how a value is spread.
ir::Value constrain(ir::Value x, const ir::Sharding& sharding);

// The order of a layout's dimensions in memory, outermost first, disturbed by no size-1 dimension.
Dims memory_order(const trace::Layout& layout);

}  // namespace lazuli::lower
