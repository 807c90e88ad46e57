// Scaled dot-product attention and its gradient.
#include "ir/attention.h"

#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// Splits the heads into those of the keys, and those that share one.
Value by_group(Call& c, Value x) {
  const int64_t heads = x.size(1) == 1 ? 1 : c.sizes("key")[1];
  return reshape(x,
                 {x.size(0), heads, x.size(1) / heads, x.size(2), x.rank() == 4 ? x.size(3) : 1});
}

ir::Attention<Value> attention_operands(Call& c) {
  const Dims& sizes = c.sizes("query");
  const auto for_each_batch = [&](Value x) {
    return broadcast(x, with_size(x.shape(), 0, sizes[0]));
  };
  ir::Attention<Value> a{by_group(c, c.stored("query")), for_each_batch(c.stored("key")),
                         for_each_batch(c.stored("value"))};
  const DType type = widened(a.query.dtype());
  a.scale = c.has("scale") ? c.stored("scale").to(type)
                           : constant(c.graph, type, 1 / std::sqrt(static_cast<double>(sizes[3])));
  if (c.has("attn_mask")) {
    Value mask = c.stored("attn_mask");
    // A mask that is seen to be shared is worth searching for keys to skip.
    if (mask.node().op == Op::Broadcast) mask = Value(c.graph, mask.node().operands[0]);
    a.bias = by_group(c, reshape(mask, joined(Dims(4 - mask.rank(), 1), mask.shape()))).to(type);
  }
  a.safe_softmax = true;
  return a;
}

ir::Attention<Value> flash_operands(Call& c) {
  ir::Attention<Value> a = attention_operands(c);
  a.causal = c.flag("is_causal");
  return a;
}

Values attend_forward(Call& c) {
  const Values results = attend(flash_operands(c));
  return {results[0], results[1] + log(results[2])};
}

Values attend_backward(Call& c) {
  ir::Attention<Value> a = flash_operands(c);
  a.grad = by_group(c, c.stored("grad_out"));
  a.peak = by_group(c, c.stored("logsumexp"));
  a.along_output = sum(widen(a.grad) * widen(by_group(c, c.stored("out"))), {4});
  a.grad_scale = a.scale;
  return attend(a);
}

// Lazuli's own: src/_lazuli/generation/operator.py defines it.
Value attend_paged(Call& c) {
  const auto of_batches = [&](Name name) {
    const Value x = c.stored(name);
    return reshape(x, {x.size(0), 1, 1, x.size(1), 1});
  };
  ir::Attention<Value> a = attention_operands(c);
  a.first = of_batches("first");
  a.end = of_batches("end");
  if (c.has("slots")) a.slots = unsqueeze(c.stored("slots"), 1);
  return move_dim(attend(a)[0], 3, 1);
}

bool has_keys(const Signature& call) { return call["key"].layout.numel() > 0; }

// Eager's kernel scales the -inf of later keys too. Which results are then NaN follows from its
// blocks.
bool scales_the_mask_away(Call& c) {
  return c.flag("is_causal") && c.has("scale") &&
         !c.params.is_positive(c.param_of(c.signature["scale"]));
}

}  // namespace

void add_attention(Registry& r) {
  r.add({"paged_attention"}, attend_paged);
  r.add({"_scaled_dot_product_flash_attention_for_cpu"}, attend_forward)
      .when(has_keys)
      .unless(scales_the_mask_away);
  r.add({"_scaled_dot_product_flash_attention_for_cpu_backward"}, attend_backward)
      .when(has_keys)
      .unless(scales_the_mask_away);
}

}  // namespace lazuli::lower
