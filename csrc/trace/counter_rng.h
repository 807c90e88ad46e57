#pragma once

#include <ATen/core/Tensor.h>

// A counter-based RNG in plain operators, so that either front end can trace through it.
namespace lazuli::trace {

// Random bits for each element of `like`, of the keys' type: int32 or int64. Each key is a scalar.
at::Tensor hash_positions(const at::Tensor& like, const at::Tensor& key,
                          const std::optional<at::Tensor>& second_key = {});

// Which elements of `x` dropout keeps. It takes two keys from the generator of `key_device`.
at::Tensor dropout_mask(const at::Tensor& x, double p, c10::Device key_device);

}  // namespace lazuli::trace
