// Reductions, scans, matrix products and convolutions.
#include "base/text.h"
#include "ir/value.h"
#include "stablehlo/builder.h"

namespace lazuli::stablehlo {
namespace {

std::string padding(const Dims& before, const Dims& after) {
  std::vector<std::string> pairs;
  pairs.reserve(before.size());
  for (int i = 0; i < length(before); ++i) pairs.push_back(list_of(Dims{before[i], after[i]}));
  return str("padding = dense<[", join(pairs, ", "), "]> : tensor<", pairs.size(), "x2xi64>");
}

// 16-bit operands stay so, and are summed in 32 bits, which is what tensor cores do.
std::string precision_config(DType operands, Precision for_f32) {
  const Precision precision = is_half(operands)        ? Precision::Default
                              : operands == DType::F32 ? for_f32
                                                       : Precision::Highest;
  const char* word = std::array{"HIGHEST", "HIGH", "DEFAULT"}[static_cast<int>(precision)];
  const std::string each = str("#stablehlo<precision ", word, ">");
  return str("precision_config = [", each, ", ", each, "]");
}

// With dimension `dim` and the next as one.
Dims merged(Dims shape, int dim) {
  shape[dim] *= shape[dim + 1];
  shape.erase(shape.begin() + dim + 1);
  return shape;
}

// An operand of a dot, from before its transpose if the dot can do that. A sharded weight is then
// gathered once for the forward and the backward pass.
struct Factor {
  Factor(const Tensor& x, int64_t batch_dims, int64_t first_summed, int64_t summed_dims)
      : array(x),
        batch(range(0, batch_dims)),
        summed(range(first_summed, first_summed + summed_dims)) {
    const Dims kept =
        joined(range(batch_dims, first_summed), range(first_summed + summed_dims, x.rank()));
    if (!x.unturned || !std::ranges::is_sorted(pick(x.order, kept))) return;
    array = *x.unturned;
    batch = pick(x.order, batch);
    summed = pick(x.order, summed);
  }

  Tensor array;
  Dims batch, summed;
};

}  // namespace

Tensor reduce(Builder& b, const ir::Node& node, const Tensor& x) {
  const auto combine = static_cast<Op>(node.attrs[0]);
  const Dims shape = joined(Dims(x.rank() - node.rank(), 1), node.shape);
  Dims reduced;
  Dims kept;
  for (int i = 0; i < x.rank(); ++i) {
    shape[i] == x.shape[i] ? kept.push_back(shape[i]) : reduced.push_back(i);
  }
  const Tensor start = b.constant(x.dtype, ir::identity(combine, x.dtype));
  if (x.numel() == 0) return b.broadcast(start, node.shape);
  return b.reshape(b.op("reduce", {x, start}, x.dtype, kept, "dimensions = " + array_of(reduced),
                        b.combiner(combine, x.dtype)),
                   node.shape);
}

// XLA knows this form of reduce_window, and does not take quadratic time over it.
Tensor scan(Builder& b, const ir::Node& node, const Tensor& x) {
  const auto combine = static_cast<Op>(node.attrs[0]);
  const int64_t dim = node.attrs[1];
  Dims sizes(x.rank(), 1);
  Dims before(x.rank(), 0);
  sizes[dim] = x.shape[dim];
  before[dim] = x.shape[dim] - 1;
  const Tensor start = b.constant(x.dtype, ir::identity(combine, x.dtype));
  return b.op(
      "reduce_window", {x, start}, x.dtype, x.shape,
      str("window_dimensions = ", array_of(sizes), ", ", padding(before, Dims(x.rank(), 0))),
      b.combiner(combine, x.dtype));
}

Tensor dot(Builder& b, const ir::Node& node, const Tensors& x, Precision precision) {
  if (x[0].numel() == 0) return b.constant(node.dtype, 0, node.shape);
  const int64_t batch = node.attrs[0];
  const int64_t summed = node.attrs[1];
  const Factor left(x[0], batch, x[0].rank() - summed, summed), right(x[1], batch, batch, summed);
  return b.op(
      "dot_general", {left.array, right.array}, node.dtype, node.shape,
      str("dot_dimension_numbers = #stablehlo.dot<lhs_batching_dimensions = ", list_of(left.batch),
          ", rhs_batching_dimensions = ", list_of(right.batch), ", lhs_contracting_dimensions = ",
          list_of(left.summed), ", rhs_contracting_dimensions = ", list_of(right.summed), ">, ",
          precision_config(x[0].dtype, precision)));
}

// A filter's gradient is a convolution of the input with the result's gradient, in which batch and
// channels trade places, and so do strides and dilations.
Tensor conv(Builder& b, const ir::Node& node, const Tensors& x, Precision precision) {
  if (x[0].numel() == 0 || x[1].numel() == 0) return b.constant(node.dtype, 0, node.shape);
  const bool forward = node.op == Op::Conv;
  const ir::Sliding sliding = ir::Sliding::of(node);
  const Dims& strides = forward ? sliding.strides : sliding.dilations;
  const Dims& dilations = forward ? sliding.dilations : sliding.strides;
  Dims after;
  for (int i = 0; i < length(strides); ++i) {
    after.push_back((node.shape[3 + i] - 1) * strides[i] + (x[1].shape[3 + i] - 1) * dilations[i] +
                    1 - sliding.before[i] - x[0].shape[3 + i]);
  }
  const auto operand = [&](int i, int group_dim) {
    return b.reshape(x[i], merged(x[i].shape, group_dim));
  };
  const std::string rest = ", " + join(range(0, length(strides)), ", ") + "]";
  const char* data = forward ? "[b, f" : "[f, b";
  const int64_t groups = x[0].shape[1];
  const Tensor result =
      b.op("convolution", {operand(0, 1), operand(1, forward ? 0 : 1)}, node.dtype,
           merged(node.shape, forward ? 1 : 0),
           str("dimension_numbers = #stablehlo.conv<", data, rest, "x", forward ? "[o, i" : "[i, o",
               rest, "->", data, rest, ">, window_strides = ", array_of(strides),
               ", rhs_dilation = ", array_of(dilations), ", ", padding(sliding.before, after),
               ", feature_group_count = ", forward ? groups : 1, " : i64, batch_group_count = ",
               forward ? 1 : groups, " : i64, ", precision_config(x[0].dtype, precision)));
  return b.reshape(result, node.shape);
}

// The reversed filter slides over the gradient, with the stride's gaps in that. XLA knows this form
// as cuDNN's gradient.
Tensor conv_input_grad(Builder& b, const ir::Node& node, const Tensors& x, Precision precision) {
  if (x[0].numel() == 0 || x[1].numel() == 0) return b.constant(node.dtype, 0, node.shape);
  const ir::Sliding sliding = ir::Sliding::of(node);
  const int dims = length(sliding.strides);
  Dims before, after;
  for (int i = 0; i < dims; ++i) {
    const int64_t reach = (x[1].shape[3 + i] - 1) * sliding.dilations[i];
    before.push_back(reach - sliding.before[i]);
    after.push_back(node.shape[3 + i] + reach - before[i] -
                    ((x[0].shape[3 + i] - 1) * sliding.strides[i] + 1));
  }
  const Tensor by_output = b.transpose(x[1], joined({1, 0}, range(2, x[1].rank())));
  Tensor filter = b.reshape(by_output, merged(by_output.shape, 1));
  filter = b.op("reverse", {filter}, filter.dtype, filter.shape,
                "dimensions = " + array_of(range(2, 2 + dims)));
  const std::string rest = ", " + join(range(0, dims), ", ") + "]";
  const Tensor result =
      b.op("convolution", {b.reshape(x[0], merged(x[0].shape, 1)), filter}, node.dtype,
           merged(node.shape, 1),
           str("dimension_numbers = #stablehlo.conv<[b, f", rest, "x[i, o", rest, "->[b, f", rest,
               ">, lhs_dilation = ", array_of(sliding.strides),
               ", rhs_dilation = ", array_of(sliding.dilations), ", ", padding(before, after),
               ", feature_group_count = ", x[0].shape[1], " : i64, batch_group_count = 1 : i64, ",
               precision_config(x[0].dtype, precision)));
  return b.reshape(result, node.shape);
}

}  // namespace lazuli::stablehlo
