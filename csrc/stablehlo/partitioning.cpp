#include "stablehlo/partitioning.h"

#include "base/text.h"

namespace lazuli::stablehlo {

Partitioning::Partitioning(Builder& b, const ir::Sharding* some) : b_(b) {
  if (some == nullptr) return;
  devices_ = some->devices();
  order_ = some->order();
}

std::string Partitioning::declarations() const {
  std::string text;
  for (int i = 0; i < length(meshes_); ++i)
    text += str("  sdy.mesh @mesh", i, " = <", meshes_[i].empty() ? "[]" : meshes_[i], ">\n");
  return text;
}

std::string Partitioning::text_of(const ir::Sharding& sharding) {
  const auto number = std::ranges::find(meshes_, sharding.mesh) - meshes_.begin();
  if (number == length(meshes_)) meshes_.push_back(sharding.mesh);
  std::vector<std::string> dims;
  dims.reserve(sharding.dims.size());
  for (const ir::Sharding::Dim& dim : sharding.dims) dims.push_back("{" + dim.axes + "}");
  return str("#sdy.sharding<@mesh", number, ", [", join(dims, ", "), "]>");
}

Tensor Partitioning::constrained(const Tensor& x, const ir::Sharding& sharding) {
  if (devices_ == 0) return x;
  return b_.op("sdy.sharding_constraint", {x}, x.dtype, x.shape, "sharding = " + text_of(sharding));
}

// XLA pads an uneven array in the same way inside, so neither of these two moves any data.
Tensor Partitioning::unpadded(const Tensor& x, const ir::Sharding& sharding) {
  const Dims shape = sharding.shape();
  if (x.shape == shape) return x;
  return constrained(b_.slice(x, Dims(x.rank(), 0), shape, Dims(x.rank(), 1)), sharding);
}

Tensor Partitioning::padded(Tensor x, const ir::Sharding& sharding) {
  x = b_.bitcast(x, sharding.dtype, sharding.shape());
  const Dims shape = sharding.padded_shape();
  if (x.shape == shape) return x;
  x = constrained(x, sharding);
  return stablehlo::padded(b_, x, b_.constant(x.dtype, 0), Dims(x.rank(), 0), Dims(x.rank(), 1),
                           shape);
}

// XLA's partitioner gives wrong results, or aborts, for some gathers, scatters and convolutions
// whose shards are uneven. This lets it split only those of `dims` whose shards cannot be.
Tensor Partitioning::evenly(const Tensor& x, DimsRef dims) {
  if (devices_ == 0) return x;
  ir::Sharding sharding = ir::Sharding::whole(x.dtype, x.shape);
  for (const int64_t dim : dims) {
    if (x.shape[dim] % devices_ == 0) sharding.dims[dim].axes = "?";
  }
  return constrained(x, sharding);
}

// It is also wrong for some convolutions that are split along anything but the batch. And it adds
// a grouped filter's gradient up over all devices, even those that hold copies of one shard.
Tensor Partitioning::convolve(const ir::Node& node, Tensors x, Precision precision) {
  const bool gives_filter = node.op == Op::ConvFilterGrad;
  const Dims batch{0}, none;
  for (int i = 0; i < 2; ++i) {
    x[i] = evenly(x[i], i == 0 || gives_filter ? batch : none);
    if (devices_ == 0 || !gives_filter || x[i].shape[1] == 1 || x[i].shape[0] % devices_ != 0)
      continue;
    ir::Sharding over_all = ir::Sharding::whole(x[i].dtype, x[i].shape);
    over_all.mesh = str("[\"all\"=", devices_, order_);
    over_all.dims[0].axes = "\"all\"";
    x[i] = constrained(x[i], over_all);
  }
  const auto write = node.op == Op::ConvInputGrad ? conv_input_grad : conv;
  return evenly(write(b_, node, x, precision), gives_filter ? none : batch);
}

// XLA takes all replicas to run this program, but each has its own. So it must not see that the
// operand is a constant, or move work across the exchange. It is flat, and so has one layout.
Tensor all_reduce(Builder& b, const Tensor& x, Op combine) {
  const auto hidden = [&](const Tensor& y) { return b.map("optimization_barrier", {y}); };
  const Tensor flat = hidden(x);
  const std::string replica = b.typed_op("replica_id", "", "", {"tensor<ui32>"});
  const Tensor number{b.typed_op("convert", replica, "tensor<ui32>", {"tensor<i32>"}), DType::I32};
  const Tensor never = b.compare("EQ", number, hidden(b.constant(DType::I32, -1)));
  const Tensor own = hidden(b.map("select", {never, b.constant(x.dtype, 0, flat.shape), flat}));
  return hidden(b.op("all_reduce", {own}, x.dtype, flat.shape,
                     "replica_groups = dense<> : tensor<0x0xi64>", b.combiner(combine, x.dtype)));
}

}  // namespace lazuli::stablehlo
