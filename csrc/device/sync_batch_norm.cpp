// The operators behind nn.SyncBatchNorm, which ATen has only for GPUs, written with others.
#include <ATen/OpMathType.h>
#include <ATen/TensorOperators.h>
#include <ATen/ops/var_mean.h>
#include <torch/library.h>

#include "device/device.h"

namespace lazuli::device {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

bool given(const Optional& tensor) { return tensor && tensor->defined(); }

Tensor wide(const Tensor& x) { return x.to(at::toOpMathType(x.scalar_type())); }

Dims all_but_channels(const Tensor& x) {
  TORCH_CHECK(x.dim() >= 2, "batch norm expects at least 2 dimensions, but got ", x.dim());
  Dims dims = range(0, x.dim());
  dims.erase(dims.begin() + 1);
  return dims;
}

// A value for each channel, shaped to broadcast against `x`.
Tensor along_channels(const Tensor& vector, const Tensor& x) {
  std::vector<int64_t> shape(all_but_channels(x).size(), 1);
  shape[0] = -1;
  return vector.reshape(shape);
}

Tensor scale_of(const Tensor& invstd, const Optional& weight, const Tensor& x) {
  return along_channels(given(weight) ? invstd * *weight : invstd, x);
}

std::tuple<Tensor, Tensor> statistics(const Tensor& x, double eps) {
  const Dims dims = all_but_channels(x);
  const auto [variance, mean] =
      at::var_mean(wide(x), c10::IntArrayRef(dims.data(), dims.size()), /*unbiased=*/false);
  return {mean, (variance + eps).rsqrt()};
}

// Joins the ranks' statistics, which are a row each.
std::tuple<Tensor, Tensor> join(const Tensor& /*x*/, const Tensor& means, const Tensor& invstds,
                                const Optional& running_mean, const Optional& running_var,
                                double momentum, double eps, const Tensor& counts) {
  const Tensor sizes = counts.to(means.scalar_type()).unsqueeze(1);
  const Tensor total = sizes.sum();
  const Tensor mean = (sizes * means).sum(0) / total;
  const Tensor squares = (sizes * (invstds.pow(-2) - eps + (means - mean).square())).sum(0);
  const auto blend = [&](const Optional& running, const Tensor& value) {
    if (given(running)) running->copy_(wide(*running) * (1 - momentum) + value * momentum);
  };
  blend(running_mean, mean);
  blend(running_var, squares / (total - 1));
  return {mean, (squares / total + eps).rsqrt()};
}

std::tuple<Tensor, Tensor> join_equal_ranks(const Tensor& x, const Tensor& means,
                                            const Tensor& invstds, const Optional& running_mean,
                                            const Optional& running_var, double momentum,
                                            double eps, int64_t count) {
  return join(x, means, invstds, running_mean, running_var, momentum, eps,
              means.new_full({means.size(0)}, count));
}

Tensor normalize(const Tensor& x, const Optional& weight, const Optional& bias, const Tensor& mean,
                 const Tensor& invstd, double /*eps*/) {
  const Tensor y = (wide(x) - along_channels(mean, x)) * scale_of(invstd, weight, x);
  return (given(bias) ? y + along_channels(*bias, x) : y).to(x.scalar_type());
}

// Returns the two sums that the ranks add up, and the gradients of the weight and the bias.
std::tuple<Tensor, Tensor, Tensor, Tensor> gradient_sums(const Tensor& grad, const Tensor& x,
                                                         const Tensor& mean, const Tensor& invstd,
                                                         const Optional& weight, bool for_input,
                                                         bool for_weight, bool for_bias) {
  const Dims dims = all_but_channels(x);
  const c10::IntArrayRef summed(dims.data(), dims.size());
  const Tensor plain = wide(grad).sum(summed);
  const Tensor centered = (wide(grad) * (wide(x) - along_channels(mean, x))).sum(summed);
  const at::ScalarType type = (given(weight) ? *weight : mean).scalar_type();
  return {for_input ? plain : Tensor(), for_input ? centered : Tensor(),
          for_weight ? (centered * invstd).to(type) : Tensor(),
          for_bias ? plain.to(type, /*non_blocking=*/false, /*copy=*/true) : Tensor()};
}

Tensor input_gradient(const Tensor& grad, const Tensor& x, const Tensor& mean, const Tensor& invstd,
                      const Optional& weight, const Tensor& plain, const Tensor& centered,
                      const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor slope = along_channels(invstd.square() * centered / total, x);
  const Tensor projected =
      wide(grad) - along_channels(plain / total, x) - (wide(x) - along_channels(mean, x)) * slope;
  return (projected * scale_of(invstd, weight, x)).to(x.scalar_type());
}

}  // namespace

void add_sync_batch_norm(torch::Library& library) {
  library.impl("batch_norm_stats", TORCH_FN(statistics));
  library.impl("batch_norm_gather_stats", TORCH_FN(join_equal_ranks));
  library.impl("batch_norm_gather_stats_with_counts", TORCH_FN(join));
  library.impl("batch_norm_elemt", TORCH_FN(normalize));
  library.impl("batch_norm_backward_reduce", TORCH_FN(gradient_sums));
  library.impl("batch_norm_backward_elemt", TORCH_FN(input_gradient));
}

}  // namespace lazuli::device
