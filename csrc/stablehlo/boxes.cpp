// Reads and writes of strided boxes.
#include "base/text.h"
#include "ir/value.h"
#include "stablehlo/builder.h"

namespace lazuli::stablehlo {
namespace {

// A box that is walked upwards, which is the only way that StableHLO knows.
struct Ascending {
  Dims starts, steps, spans, flipped;

  explicit Ascending(const ir::Box& box) : starts(box.starts) {
    for (int i = 0; i < length(starts); ++i) {
      steps.push_back(box.sizes[i] == 1 ? 1 : std::abs(box.steps[i]));
      spans.push_back((box.sizes[i] - 1) * steps[i] + 1);
      if (box.sizes[i] == 1 || box.steps[i] > 0) continue;
      starts[i] -= spans[i] - 1;
      flipped.push_back(i);
    }
  }

  Tensor flip(Builder& b, const Tensor& x) const {
    if (flipped.empty()) return x;
    return b.op("reverse", {x}, x.dtype, x.shape, "dimensions = " + array_of(flipped));
  }

  // `operands`, followed by the starts.
  Tensors with_starts(Builder& b, Tensors operands, const Tensors& offsets) const {
    for (int i = 0; i < length(starts); ++i) {
      const Tensor start = b.integer(starts[i]);
      operands.push_back(offsets[i].name.empty() ? start : b.map("add", {start, offsets[i]}));
    }
    return operands;
  }

  Tensor read_spans(Builder& b, const Tensor& x, const Tensors& offsets) const {
    return b.op("dynamic_slice", with_starts(b, {x}, offsets), x.dtype, spans,
                "slice_sizes = " + array_of(spans));
  }
};

}  // namespace

Tensor padded(Builder& b, const Tensor& x, const Tensor& fill, const Dims& before,
              const Dims& steps, const Dims& shape) {
  Dims after;
  Dims between;
  for (int i = 0; i < x.rank(); ++i) {
    after.push_back(shape[i] - before[i] - (x.shape[i] - 1) * steps[i] - 1);
    between.push_back(steps[i] - 1);
  }
  return b.op("pad", {x, fill}, x.dtype, shape,
              str("edge_padding_low = ", array_of(before), ", edge_padding_high = ",
                  array_of(after), ", interior_padding = ", array_of(between)));
}

Tensor slice(Builder& b, const ir::Node& node, const Tensor& x, const Tensors& offsets) {
  const ir::Box box = ir::Box::of(node, node.shape);
  const Ascending up(box);
  if (box.is_static()) return up.flip(b, b.slice(x, up.starts, box.sizes, up.steps));
  return up.flip(b, b.slice(up.read_spans(b, x, offsets), Dims(x.rank(), 0), box.sizes, up.steps));
}

Tensor update(Builder& b, const ir::Node& node, const Tensors& x, const Tensors& offsets) {
  if (x[1].numel() == 0) return x[0];
  const Ascending up(ir::Box::of(node, x[1].shape));
  Tensor value = up.flip(b, x[1]);
  if (value.shape != up.spans) {
    const auto spread = [&](const Tensor& dense) {
      return padded(b, dense, b.constant(dense.dtype, 0), Dims(node.rank(), 0), up.steps, up.spans);
    };
    value = b.map("select", {spread(b.constant(DType::Bool, 1, value.shape)), spread(value),
                             up.read_spans(b, x[0], offsets)});
  }
  return b.op("dynamic_update_slice", up.with_starts(b, {x[0], value}, offsets), node.dtype,
              node.shape);
}

Tensor pad(Builder& b, const ir::Node& node, const Tensors& x) {
  if (x[0].numel() == 0) return b.broadcast(x[1], node.shape);
  return padded(b, x[0], x[1], node.attrs, Dims(node.rank(), 1), node.shape);
}

}  // namespace lazuli::stablehlo
