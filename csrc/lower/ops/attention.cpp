// Scaled dot-product attention and its gradient.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// Arrays are [batch, key head, query head within it, position, feature], so that heads which share
// their keys are just more rows of one product.
class Attention {
 public:
  explicit Attention(Call& c) : c(c), key(c.stored("key")), value(c.stored("value")) {
    const Dims& sizes = c.sizes("query");
    key = broadcast(key, with_size(key.shape(), 0, sizes[0]));
    value = broadcast(value, with_size(value.shape(), 0, sizes[0]));
    query = by_group(c.stored("query"));
    const DType type = widened(query.dtype());
    scale = c.has("scale") ? c.stored("scale").to(type)
                           : constant(c.graph, type, 1 / std::sqrt(static_cast<double>(sizes[3])));
    scores = dot(query, transposed(key), 2, 1) * scale;
    if (c.has("attn_mask")) {
      const Dims shape = with_size(sizes, 3, key.size(2));
      scores = scores + by_group(broadcast(c.stored("attn_mask").to(type), shape));
    }
    if (c.flag("is_causal")) {
      const auto position = [&](int64_t dim) { return c.positions(scores.size(dim), dim, 5).to(DType::I32); };
      scores = where(position(4) <= position(3), scores, -kInfinity);
    }
  }

  [[nodiscard]] Value by_group(Value x) const {
    const int64_t heads = key.size(1);
    return reshape(x, {x.size(0), heads, x.size(1) / heads, x.size(2), x.rank() == 4 ? x.size(3) : 1});
  }

  // The sum over query heads and positions of weights[..., key] times x[..., feature].
  [[nodiscard]] Value for_each_key(Value weights, Value x) const {
    return dot(move_dim(weights.to(x.dtype()), 4, 2), x, 2, 2);
  }

  Call& c;
  Value query, key, value, scale, scores;
};

bool has_keys(const Signature& call) { return call["key"].layout.numel() > 0; }

}  // namespace

void add_attention(Registry& r) {
  r.add({"_scaled_dot_product_flash_attention_for_cpu"}, [](Call& c) {
    const Attention a(c);
    // A query that may see no key gets zeros.
    Value peak = reduce(a.scores, Op::Max, {4});
    peak = where(eq(peak, -kInfinity), 0, peak);
    const Value weights = exp(a.scores - peak);
    Value total = sum(weights, {4});
    total = where(eq(total, 0), 1, total);
    const Value share = 1 / total;
    return Values{dot(weights.to(a.value.dtype()), a.value, 2, 1) * share, peak + log(total)};
  }).when(has_keys);

  r.add({"_scaled_dot_product_flash_attention_for_cpu_backward"}, [](Call& c) {
    const Attention a(c);
    const Value grad = a.by_group(c.stored("grad_out"));
    const Value weights = exp(a.scores - a.by_group(c.stored("logsumexp")));
    const Value along_output = sum(widen(grad) * widen(a.by_group(c.stored("out"))), {4});
    const Value score_grad = weights * (dot(grad, transposed(a.value), 2, 1) - along_output) * a.scale;
    return Values{dot(score_grad.to(a.key.dtype()), a.key, 2, 1), a.for_each_key(score_grad, a.query),
                  a.for_each_key(weights, grad)};
  }).when(has_keys);
}

}  // namespace lazuli::lower
