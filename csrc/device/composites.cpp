// Operators that PyTorch expects a device to have, or that are best written with other operators.
#include <ATen/TensorOperators.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/ones_like.h>
#include <torch/library.h>

#include "base/settings.h"
#include "device/capture.h"
#include "device/device.h"
#include "trace/counter_rng.h"
#include "trace/transformer.h"

namespace lazuli::device {
namespace {

using at::Tensor;
using Optional = std::optional<Tensor>;

Tensor plus(const Tensor& x, const Optional& bias) {
  return bias && bias->defined() ? x + *bias : x;
}

// Autograd sees through the cells, so their last result, a workspace for backward, goes unused.
std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& from_input, const Tensor& from_hidden,
                                             const Tensor& cell, const Optional& input_bias,
                                             const Optional& hidden_bias) {
  const std::vector<Tensor> gates =
      (plus(from_hidden, hidden_bias) + plus(from_input, input_bias)).chunk(4, 1);
  const Tensor next = gates[1].sigmoid() * cell + gates[0].sigmoid() * gates[2].tanh();
  return {gates[3].sigmoid() * next.tanh(), next, Tensor()};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& from_input, const Tensor& from_hidden,
                                    const Tensor& hidden, const Optional& input_bias,
                                    const Optional& hidden_bias) {
  const std::vector<Tensor> x = plus(from_input, input_bias).chunk(3, 1);
  const std::vector<Tensor> h = plus(from_hidden, hidden_bias).chunk(3, 1);
  const Tensor candidate = (x[2] + h[2] * (h[0] + x[0]).sigmoid()).tanh();
  return {(hidden - candidate) * (h[1] + x[1]).sigmoid() + candidate, Tensor()};
}

// The same draws and roundings as the CPU's dropout, with only the mask made by ATen.
std::tuple<Tensor, Tensor> dropout(const Tensor& x, double p, std::optional<bool> train) {
  const at::TensorOptions bools = x.options().dtype(at::kBool);
  if (!train.value_or(true) || x.numel() == 0) return {x.clone(), at::ones_like(x, bools)};
  const Tensor mask =
      settings::dropout.number() == settings::kCounterMasks && x.numel() <= INT32_MAX
          ? trace::dropout_mask(x, p, Recording::active() != nullptr ? x.device() : at::kCPU)
          : at::empty_like(x, bools).bernoulli_(1 - p);
  return {x * (p == 1 ? mask.to(x.dtype()) : mask.to(x.dtype()).div(1 - p)), mask};
}

bool equal(const Tensor& a, const Tensor& b) {
  return a.sizes() == b.sizes() && a.eq(b).all().item<bool>();
}

// Lets `module.to` swap the data of a parameter, which keeps tied weights tied.
bool can_share_a_variable(const Tensor& a, const Tensor& b) {
  const auto is_dense = [](const Tensor& x) {
    return x.layout() == at::kStrided && !x.is_quantized() && !x.is_nested() &&
           (is_ours(x) || x.is_cpu());
  };
  if (a.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(b.key_set())) return true;
  return is_dense(a) && is_dense(b) &&
         a.key_set().has(c10::DispatchKey::Python) == b.key_set().has(c10::DispatchKey::Python);
}

}  // namespace

void add_composites(torch::Library& below_autograd, torch::Library& above_autograd) {
  for (torch::Library* library : {&below_autograd, &above_autograd}) {
    library->impl("_thnn_fused_lstm_cell", TORCH_FN(lstm_cell));
    library->impl("_thnn_fused_gru_cell", TORCH_FN(gru_cell));
    library->impl("_has_compatible_shallow_copy_type", TORCH_FN(can_share_a_variable));
  }
  torch::Library& library = below_autograd;
  library.impl("_native_multi_head_attention", TORCH_FN(trace::multi_head_attention));
  library.impl("_transformer_encoder_layer_fwd", TORCH_FN(trace::encoder_layer));
  library.impl("native_dropout", TORCH_FN(dropout));
  library.impl("equal", TORCH_FN(equal));
  library.impl("_lazy_clone", [](const Tensor& x) { return x.clone(); });
  // Saying no keeps nn.TransformerEncoder from switching to nested tensors.
  library.impl("_nested_tensor_from_mask_left_aligned",
               [](const Tensor& /*x*/, const Tensor& /*mask*/) { return false; });
  // Attention takes the path that it would take on the CPU; the choice looks only at sizes.
  library.impl("_fused_sdp_choice", TORCH_FN(at::native::_fused_sdp_choice_cpp));
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(
      &at::native::_fused_sdp_choice_cpp);
}

}  // namespace lazuli::device
