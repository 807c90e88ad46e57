// Loss functions and their gradients.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

Value reduced(Call& c, Value losses) {
  if (c.integer("reduction") == kNoReduction) return losses;
  return c.integer("reduction") == kMean ? mean(losses, all_dims(losses))
                                         : sum(losses, all_dims(losses));
}

Value weighted(Call& c, Value x) { return c.has("weight") ? x * c["weight"] : x; }

// Adds a loss of each element, and its gradient from the slope.
template <class Loss, class Slope>
Lowering& add_loss(Registry& r, const std::string& family, Loss loss, Slope slope) {
  r.add({(family + "_backward").c_str()}, [slope](Call& c) {
    const Value grad = weighted(c, slope(c, c["self"], c["target"]) * c["grad_output"]);
    return c.integer("reduction") == kMean ? grad / product(c.sizes("self")) : grad;
  });
  return r.add({family.c_str()}, [loss](Call& c) {
    return reduced(c, weighted(c, loss(c, c["self"], c["target"])));
  });
}

// Classes lie along dimension 1, or 0 for a single sample. Targets get size 1 there.
struct Labels {
  explicit Labels(Call& c) : shape(c.sizes("self")), dim(length(shape) == 1 ? 0 : 1) {
    c.set_common(*trace::ir_type(c.signature["self"].layout.dtype));
    target = reshape(c.stored("target").to(DType::I64), with_size(shape, dim, 1));
    counts = ne(target, c.integer("ignore_index"));
    weight = where(counts,
                   c.has("weight") ? gather(flatten(c["weight"]), {target}, {-1}, target.shape())
                                   : c.number(1),
                   0);
  }

  Dims shape;
  int64_t dim;
  Value target, counts, weight;
};

std::vector<trace::Requirement> labels_exist(const Signature& call) {
  const Dims& shape = call["self"].layout.sizes;
  if (shape.empty() || call["target"].kind != Argument::Tensor) return {};
  return {{call["target"].tensor, 0, shape[shape.size() == 1 ? 0 : 1] - 1,
           call["ignore_index"].ints[0]}};
}

Values negative_log_likelihood(Call& c) {
  const Labels labels(c);
  const Value picked = gather(c["self"], {labels.target},
                              indexing(length(labels.shape), labels.dim), labels.target.shape());
  const Value losses = where(labels.counts, -picked * labels.weight, 0);
  const Value total_weight = sum(labels.weight, all_dims(losses));
  if (c.integer("reduction") == kNoReduction)
    return {losses, labels.dim == 0 ? total_weight : c.number(0)};
  const Value total = sum(losses, all_dims(losses));
  return {c.integer("reduction") == kMean ? total / total_weight : total, total_weight};
}

Value negative_log_likelihood_backward(Call& c) {
  const Labels labels(c);
  Value grad = c["grad_output"];
  grad = reshape(grad, grad.numel() == 1 ? Dims() : labels.target.shape());
  if (c.integer("reduction") == kMean) grad = grad / c["total_weight"];
  // Narrow indices keep the comparison in one vector.
  const DType index = labels.shape[labels.dim] < INT32_MAX ? DType::I32 : DType::I64;
  const Value classes = c.positions(labels.shape[labels.dim], labels.dim, length(labels.shape));
  return where(eq(classes.to(index), labels.target.to(index)),
               where(labels.counts, -grad * labels.weight, 0), 0);
}

}  // namespace

void add_loss(Registry& r) {
  r.add({"nll_loss_forward", "nll_loss2d_forward"}, negative_log_likelihood)
      .requiring(labels_exist);
  r.add({"nll_loss_backward", "nll_loss2d_backward"}, negative_log_likelihood_backward);
  add_loss(
      r, "mse_loss", [](Call&, Value x, Value y) { return square(x - y); },
      [](Call&, Value x, Value y) { return 2 * (x - y); });
  add_loss(
      r, "smooth_l1_loss",
      [](Call& c, Value x, Value y) {
        const Value gap = abs(x - y);
        return where(gap < c.wide("beta"), 0.5 * gap * gap / c.wide("beta"),
                     gap - 0.5 * c.wide("beta"));
      },
      [](Call& c, Value x, Value y) {
        const Value gap = x - y;
        return where(gap <= -c.wide("beta"), -1,
                     where(gap >= c.wide("beta"), 1, gap / c.wide("beta")));
      });
  add_loss(
      r, "huber_loss",
      [](Call& c, Value x, Value y) {
        const Value gap = abs(x - y);
        return where(gap < c.wide("delta"), 0.5 * gap * gap,
                     c.wide("delta") * (gap - 0.5 * c.wide("delta")));
      },
      [](Call& c, Value x, Value y) { return clamp(x - y, -c.wide("delta"), c.wide("delta")); });
  add_loss(
      r, "binary_cross_entropy",
      [](Call&, Value x, Value y) {
        y = reshape(y, x.shape());
        return (y - 1) * maximum(log1p(-x), -100) - y * maximum(log(x), -100);
      },
      [](Call&, Value x, Value y) {
        return (x - reshape(y, x.shape())) / maximum((1 - x) * x, 1e-12);
      })
      .requiring([](const Signature& call) {
        return std::vector<trace::Requirement>{{call["self"].tensor, 0, 1},
                                               {call["target"].tensor, 0, 1}};
      });
  r.add({"binary_cross_entropy_with_logits"}, [](Call& c) {
    const Value x = c["self"];
    const Value y = c["target"];
    const Value likely =
        c.has("pos_weight") ? ((c["pos_weight"] - 1) * y + 1) * log_sigmoid(x) : log_sigmoid(x);
    return reduced(c, weighted(c, (1 - y) * x - likely));
  });
}

}  // namespace lazuli::lower
