// PyTorch's fused transformer layers, spelled out in ordinary operators.
#include "trace/transformer.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>

namespace lazuli::trace {

using at::Tensor;

std::tuple<Tensor, Tensor> multi_head_attention(const Tensor& query, const Tensor& key,
                                                const Tensor& value, int64_t width, int64_t heads,
                                                const Tensor& weight, const Tensor& bias,
                                                const Tensor& out_weight, const Tensor& out_bias,
                                                const std::optional<Tensor>& mask,
                                                bool need_weights, bool average_weights,
                                                std::optional<int64_t> mask_type) {
  const auto project = [&](const Tensor& x, int64_t i) {
    return at::linear(x, weight.narrow(0, i * width, width), bias.narrow(0, i * width, width))
        .unflatten(2, {heads, width / heads})
        .transpose(1, 2);
  };
  Tensor scores =
      (project(query, 0) / std::sqrt(width / heads)).matmul(project(key, 1).transpose(2, 3));
  if (mask && mask->defined()) {
    const bool masks_keys = mask->dim() == 2 && mask_type == 1;
    scores = scores.masked_fill(
        (masks_keys ? mask->unsqueeze(1).unsqueeze(1) : *mask).to(at::kBool), -INFINITY);
  }
  const Tensor weights = scores.softmax(3);
  const Tensor out = at::linear(weights.matmul(project(value, 2)).transpose(1, 2).flatten(2),
                                out_weight, out_bias);
  return {out, !need_weights ? Tensor() : average_weights ? weights.mean(1) : weights};
}

Tensor encoder_layer(const Tensor& source, int64_t width, int64_t heads, const Tensor& weight,
                     const Tensor& bias, const Tensor& out_weight, const Tensor& out_bias,
                     bool use_gelu, bool norm_first, double eps, const Tensor& norm_weight_1,
                     const Tensor& norm_bias_1, const Tensor& norm_weight_2,
                     const Tensor& norm_bias_2, const Tensor& up_weight, const Tensor& up_bias,
                     const Tensor& down_weight, const Tensor& down_bias,
                     const std::optional<Tensor>& mask, std::optional<int64_t> mask_type) {
  const auto residual = [&](const Tensor& x, const Tensor& scale, const Tensor& shift,
                            const auto& block) {
    const auto norm = [&](const Tensor& y) {
      return at::layer_norm(y, {width}, scale, shift, eps);
    };
    return norm_first ? block(norm(x)) + x : norm(block(x) + x);
  };
  const Tensor attended = residual(source, norm_weight_1, norm_bias_1, [&](const Tensor& x) {
    return std::get<0>(multi_head_attention(x, x, x, width, heads, weight, bias, out_weight,
                                            out_bias, mask, false, false, mask_type));
  });
  return residual(attended, norm_weight_2, norm_bias_2, [&](const Tensor& x) {
    const Tensor hidden = at::linear(x, up_weight, up_bias);
    return at::linear(use_gelu ? at::gelu(hidden) : hidden.relu(), down_weight, down_bias);
  });
}

}  // namespace lazuli::trace
