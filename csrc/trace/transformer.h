#pragma once

#include <ATen/core/Tensor.h>

// The fused operators that nn.MultiheadAttention and nn.TransformerEncoderLayer use in evaluation,
// spelled out in plain ones, so that either front end can trace through them.
namespace lazuli::trace {

std::tuple<at::Tensor, at::Tensor> multi_head_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, int64_t width,
    int64_t heads, const at::Tensor& weight, const at::Tensor& bias, const at::Tensor& out_weight,
    const at::Tensor& out_bias, const std::optional<at::Tensor>& mask, bool need_weights,
    bool average_weights, std::optional<int64_t> mask_type);

at::Tensor encoder_layer(const at::Tensor& source, int64_t width, int64_t heads,
                         const at::Tensor& weight, const at::Tensor& bias,
                         const at::Tensor& out_weight, const at::Tensor& out_bias, bool use_gelu,
                         bool norm_first, double eps, const at::Tensor& norm_weight_1,
                         const at::Tensor& norm_bias_1, const at::Tensor& norm_weight_2,
                         const at::Tensor& norm_bias_2, const at::Tensor& up_weight,
                         const at::Tensor& up_bias, const at::Tensor& down_weight,
                         const at::Tensor& down_bias, const std::optional<at::Tensor>& mask,
                         std::optional<int64_t> mask_type);

}  // namespace lazuli::trace
