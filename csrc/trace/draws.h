// Random operators that give eager's numbers from eager's stream, in a fraction of its time.
#pragma once

#include <ATen/core/stack.h>

#include "trace/operator.h"

namespace lazuli::trace {

// Runs a call on CPU tensors. For any that it does not know it returns false, and has drawn
// nothing.
bool draw_faster(const Operator& op, torch::jit::Stack& stack);

// `multinomial(weights, 1)` in the same way. Empty for weights that it leaves to eager.
std::optional<at::Tensor> one_sample_each(const at::Tensor& weights,
                                          const std::optional<at::Generator>& generator);

}  // namespace lazuli::trace
