// Eager takes the largest of weight / Exp(1), in a dozen calls that each cost more than a policy's
// few actions do. This does the same arithmetic on the same random numbers in one.
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>

#include "device/device.h"

namespace lazuli::device {

bool draw_one_sample(const trace::Operator& op, torch::jit::Stack& stack) {
  // Beyond this, ATen's vectors make up for its calls.
  constexpr int64_t kMostWeights = 4096;
  if (op.family != "multinomial" || op.returned_parameters[0] >= 0) return false;
  const std::span<c10::IValue> arguments = std::span(stack).last(op.parameters.size());
  const at::Tensor weights = arguments[0].toTensor();
  if (!weights.is_cpu() || weights.scalar_type() != at::kFloat || weights.dim() < 1 ||
      weights.dim() > 2 || !weights.is_contiguous() || weights.is_neg() || weights.numel() == 0 ||
      weights.numel() > kMostWeights || arguments[1].toInt() != 1)
    return false;
  const int64_t choices = weights.size(-1);
  const int64_t rows = weights.numel() / choices;
  const auto row = [&](int64_t i) {
    return std::span(weights.const_data_ptr<float>() + i * choices, choices);
  };
  for (int64_t i = 0; i < rows; ++i) {
    if (!std::ranges::all_of(row(i), [](float x) { return x >= 0 && std::isfinite(x); }) ||
        std::ranges::max(row(i)) == 0)
      return false;
  }

  const at::Tensor times =
      at::empty_like(weights).exponential_(1, arguments[3].toOptional<at::Generator>());
  Dims sizes = to_dims(weights.sizes());
  sizes.back() = 1;
  at::Tensor samples = at::detail::empty_cpu({sizes.data(), sizes.size()}, at::kLong);
  for (int64_t i = 0; i < rows; ++i) {
    const std::span scores(times.mutable_data_ptr<float>() + i * choices, choices);
    std::ranges::transform(row(i), scores, scores.begin(), std::divides<>());
    const auto is_less = [](float a, float b) {
      return a < b || (std::isnan(b) && !std::isnan(a));
    };
    samples.mutable_data_ptr<int64_t>()[i] =
        std::ranges::max_element(scores, is_less) - scores.begin();
  }
  torch::jit::drop(stack, op.parameters.size());
  stack.emplace_back(std::move(samples));
  return true;
}

}  // namespace lazuli::device
