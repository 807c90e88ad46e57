// Softmax, attention and their gradients in other primitives. Attention goes by tiles of queries.
#include "ir/arithmetic.h"
#include "ir/shaping.h"
#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

using ir::Box;
using ir::DType;
using ir::kInfinity;
using ir::Value;
using ir::Values;

// Each tile is a few more kernels to plan, so very long sequences get larger tiles, not more.
constexpr int64_t kMaxTiles = 96;
constexpr int64_t kMinTileQueries = 96;

// Heads that share their keys are just more rows of one product.
class Tiles {
 public:
  Tiles(const ir::Attention<Value>& operands, int64_t tile_scores)
      : a(operands),
        batch_dims_(a.query.rank() - 3),
        queries_(batch_dims_ + 1),
        keys_(batch_dims_ + 2),
        all_(Box::whole(ir::with_size(a.query.shape(), keys_, a.key.size(-2)))),
        most_(std::max(tile_scores, product(all_.sizes) / kMaxTiles)) {}

  [[nodiscard]] Values split(const Box& box, int dim) const {
    if (dim == batch_dims_) dim = queries_;
    const int64_t scores = product(box.sizes);
    if (dim == keys_ || scores <= most_) return a.grad ? backward(seen(box)) : forward(seen(box));
    const int64_t size = box.sizes[dim];
    const int64_t fitting = std::max(size * most_ / scores, dim == queries_ ? kMinTileQueries : 1);
    const int64_t count = ceil_div(size, fitting);
    std::array<Values, 3> parts;
    for (int64_t i = 0; i < count; ++i) {
      Box part = box;
      part.starts[dim] = size * i / count;
      part.sizes[dim] = size * (i + 1) / count - part.starts[dim];
      const Values results = split(part, dim + 1);
      for (int k = 0; k < length(parts); ++k) parts[k].push_back(results[k]);
    }
    Values whole;
    for (const Values& list : parts) {
      const bool is_for_keys = a.grad && !whole.empty();
      whole.push_back(is_for_keys && dim == queries_
                          ? std::accumulate(list.begin() + 1, list.end(), list[0])
                          : concat(list, dim));
    }
    return whole;
  }

  [[nodiscard]] Values whole() const { return split(all_, 0); }

 private:
  // Without the keys that none of its queries may see.
  [[nodiscard]] Box seen(Box box) const {
    if (a.causal)
      box.sizes[keys_] = std::min(box.sizes[keys_], box.starts[queries_] + box.sizes[queries_]);
    return box;
  }

  [[nodiscard]] Value of_scores(Value x, const Box& box) const {
    return x.rank() == 0 ? x : slice(broadcast(x, all_.sizes), box);
  }

  [[nodiscard]] Value of_queries(Value x, Box box) const {
    box.sizes[keys_] = x.size(keys_);
    return slice(x, box);
  }

  [[nodiscard]] Value of_keys(Value x, const Box& box) const {
    for (int dim = 0; dim < batch_dims_; ++dim) x = narrow(x, dim, box.starts[dim], box.sizes[dim]);
    return narrow(x, batch_dims_, 0, box.sizes[keys_]);
  }

  [[nodiscard]] Value times(Value x, Value by_key, const Box& box) const {
    return dot(x.to(by_key.dtype()), of_keys(by_key, box), batch_dims_, 1);
  }

  [[nodiscard]] Value against(Value by_query, Value by_key, const Box& box) const {
    return dot(of_queries(by_query, box), transposed(of_keys(by_key, box)), batch_dims_, 1);
  }

  [[nodiscard]] Value kept(Value x, const Box& box) const {
    return a.keep ? x * of_scores(a.keep, box).to(x.dtype()) : x;
  }

  [[nodiscard]] Value scores(const Box& box) const {
    Value x = against(a.query, a.key, box) * a.scale;
    if (a.causal) {
      const auto position = [&](int dim) {
        return along(iota(x.graph(), box.sizes[dim]), dim, x.rank()).to(DType::I32);
      };
      x = where(position(keys_) <= position(queries_) + box.starts[queries_], x, -kInfinity);
    }
    if (a.bias) x = x + of_scores(a.bias, box);
    return a.hidden ? where(of_scores(a.hidden, box), of_scores(a.fill, box), x) : x;
  }

  [[nodiscard]] Values forward(const Box& box) const {
    const Value x = scores(box);
    Value peak = reduce(x, ir::Op::Max, {keys_});
    peak = where(eq(peak, -kInfinity), 0, peak);
    const Value weights = exp(x - peak);
    Value total = sum(weights, {keys_});
    if (a.safe_softmax) total = where(eq(total, 0), 1, total);
    const Value share = 1 / total;
    return {(times(kept(weights, box), a.value, box) * share).to(a.value.dtype()), peak, total};
  }

  [[nodiscard]] Values backward(const Box& box) const {
    const auto for_each_key = [&](Value x, Value by_query) {
      const Value part = dot(move_dim(x.to(by_query.dtype()), keys_, batch_dims_),
                             of_queries(by_query, box), batch_dims_, 2);
      const Dims none(part.rank(), 0);
      return pad(part, like(part, 0), none,
                 ir::with_size(none, batch_dims_, a.key.size(-2) - box.sizes[keys_]));
    };
    Value weights = exp(scores(box) - of_queries(a.peak, box));
    if (a.share) weights = weights * of_queries(a.share, box);
    Value grad =
        weights * (kept(against(a.grad, a.value, box), box) - of_queries(a.along_output, box));
    if (a.hidden) grad = where(of_scores(a.hidden, box), a.grad_fill, grad);
    grad = grad * a.grad_scale;
    return {times(grad, a.key, box), for_each_key(grad, a.query),
            for_each_key(kept(weights, box), a.grad)};
  }

  const ir::Attention<Value>& a;
  int batch_dims_, queries_, keys_;
  Box all_;
  int64_t most_;
};

// With its slots and its ranges as a gather and a mask.
ir::Attention<Value> unpaged(ir::Attention<Value> a) {
  if (a.slots) {
    const int dim = a.key.rank() - 2;
    Dims follows = all_dims(a.key);
    follows[dim] = -1;
    const Value index = unsqueeze(a.slots.to(DType::I64), dim + 1);
    for (Value* x : {&a.key, &a.value})
      *x = gather(*x, {index}, follows, ir::with_size(x->shape(), dim, a.slots.size(-1)));
  }
  if (!a.first) return a;
  const Value position = iota(a.key.graph(), a.key.size(-2)).to(DType::I32);
  const Value outside = (position < a.first) | (a.end <= position);
  const Value nothing = like(a.scale, -kInfinity);
  a.fill = a.hidden ? where(outside, nothing, a.fill) : nothing;
  a.hidden = a.hidden ? a.hidden | outside : outside;
  return a;
}

ir::Attention<const ir::Node*> operands_of(const ir::Graph& graph, const ir::Node& node) {
  return ir::Attention<const ir::Node*>::of(node, [&](int i) { return &graph[node.operands[i]]; });
}

}  // namespace

// Only this kernel reads slots in place. Without ranges to skip, GEMMs do as well from a few tiles
// of queries on, and for keys that fill few vectors.
bool AttentionSupport::suits_few_queries(const ir::Graph& graph, const ir::Node& attention) const {
  constexpr int64_t kMostQueries = 8;
  constexpr int64_t kFewestKeys = 16;
  constexpr int64_t kFewestFeatures = 16;
  const auto a = operands_of(graph, attention);
  const bool is_plain = !a.causal && a.grad == nullptr && a.hidden == nullptr &&
                        a.keep == nullptr && a.scale->numel() == 1 &&
                        widened(a.query->dtype) == DType::F32;
  if (!has_flash || !is_plain || a.query->numel() == 0 || a.value->numel() == 0) return false;
  if (a.slots != nullptr) return a.slots->numel() > 0;
  return a.first != nullptr ||
         (a.query->shape.end()[-2] <= kMostQueries && a.key->shape.end()[-2] >= kFewestKeys &&
          std::min(a.key->shape.back(), a.value->shape.back()) >= kFewestFeatures);
}

// The flash kernel's vectors run along the queries. Few keys do not repay turning those and the
// output.
bool AttentionSupport::suits_flash(int64_t queries, int64_t keys) const {
  constexpr int64_t kFewestQueries = 32;
  constexpr int64_t kFewestKeys = 128;
  return has_flash && queries >= kFewestQueries && keys >= kFewestKeys &&
         std::max(queries, keys) <= INT32_MAX;
}

bool AttentionSupport::suits_flash(const ir::Node& query, const ir::Node& value) const {
  // It keeps a block's features in cache.
  constexpr int64_t kMostFeatures = 512;
  return suits_flash(query.shape.end()[-2], value.shape.end()[-2]) &&
         !(has_bf16_products && query.dtype == DType::BF16) && query.numel() > 0 &&
         value.numel() > 0 && std::max(query.shape.back(), value.shape.back()) <= kMostFeatures;
}

Value spelled_out_softmax(const ir::Node& node, Rebuilder& moved) {
  const Value x = moved[node.operands[0]];
  const Dims dim{node.attrs[0]};
  if (node.op == ir::Op::SoftmaxGrad) {
    const Value weights = moved[node.operands[1]];
    return (x - sum(x * weights, dim)) * weights;
  }
  const Value peak = reduce(x, ir::Op::Max, dim);
  const Value grown = exp(x - peak);
  const Value weights = grown * (1 / sum(grown, dim));
  return node.attrs[1] != 0 ? where(eq(peak, -kInfinity), 0, weights) : weights;
}

void spell_out_attention(ir::Graph& graph, const AttentionSupport& support) {
  for (ir::Node& node : graph.nodes) {
    if (is_attention(node.op)) node.attrs[3] = support.suits_few_queries(graph, node) ? 1 : 0;
  }
  replace_attention(
      graph,
      [&](const ir::Node& node) {
        if (is_softmax(node.op)) {
          return node.rank() < 2 || node.attrs[0] != node.rank() - 1 ||
                 !support.suits_flash(node.shape.end()[-2], node.shape.back());
        }
        const auto a = operands_of(graph, node);
        return !a.few_queries && (a.first != nullptr || a.slots != nullptr ||
                                  !support.suits_flash(*a.query, *a.value));
      },
      [&](const ir::Attention<Value>& a) {
        return Tiles(unpaged(a), support.tile_scores).whole();
      });
}

}  // namespace lazuli::passes
