// The attention primitives.
#pragma once

#include "ir/value.h"

namespace lazuli::ir {

// The operands of Attention or AttentionGrad, as values, nodes or whatever stands for them. One
// that is absent is T(). attrs: a bit for each that is present, causal, safe_softmax,
// few_queries
//
//   scores  = hidden ? fill : query · key * scale + bias;  -inf for a later key, if causal
//   weights = exp(scores - peak), where peak is a query's largest score, or 0 if that is -inf
//   output  = (weights * keep) · value / total, where total is the sum of a query's weights
//
// Attention gives the output, the peak and the total. AttentionGrad gives the gradients of the
// query, the key and the value, from these of the product:
//
//   (hidden ? grad_fill : weights * share * (grad · value * keep - along_output)) * grad_scale
template <class T>
struct Attention {
  T query{};          // [batch..., heads that share their keys, queries, features]
  T key{}, value{};   // [batch..., keys, features]
  T scale{}, bias{};  // These and the rest broadcast to the scores. Floats are of the widened type.
  T hidden{}, fill{};  // Both or neither.
  T keep{};            // Bool
  // I32. A key outside a query's range is hidden. It may be skipped, so its value must be finite.
  T first{}, end{};
  T grad{};  // Of the output. It and the rest are only for the gradient.
  T peak{}, share{}, along_output{}, grad_scale{}, grad_fill{};
  // I32 [batch..., keys], which broadcasts: the row of `key` and `value` that each key has, clamped
  // into range. Such attention has no gradient.
  T slots{};
  bool causal = false;
  bool few_queries = false;   // The CPU's kernel for those has been chosen.
  bool safe_softmax = false;  // A total of 0 counts as 1: such a query gets zeros, and not NaN.

  auto operands() {
    return std::array{&query, &key,          &value,      &scale,     &bias, &hidden,
                      &fill,  &keep,         &first,      &end,       &grad, &peak,
                      &share, &along_output, &grad_scale, &grad_fill, &slots};
  }

  // `operand(i)` gives the node's i-th.
  static Attention of(const Node& node, const auto& operand) {
    Attention a{.causal = node.attrs[1] != 0,
                .few_queries = node.attrs[3] != 0,
                .safe_softmax = node.attrs[2] != 0};
    for (int bit = 0, next = 0; T* each : a.operands()) {
      if ((node.attrs[0] >> bit++ & 1) != 0) *each = operand(next++);
    }
    return a;
  }
};

// The three results of the gradient if `grad` is given, and otherwise of attention itself.
Values attend(Attention<Value> operands);

}  // namespace lazuli::ir
