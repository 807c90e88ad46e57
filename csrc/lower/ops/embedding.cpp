// Embedding tables.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

enum BagMode : uint8_t { kBagSum, kBagMean, kBagMax };

std::vector<trace::Requirement> rows_exist(const Signature& call) {
  const Dims& table = call["weight"].layout.sizes;
  return indices_below(call["indices"], table.empty() ? 0 : table[0]);
}

Value tally(Call& c, int64_t bins, Value index, Value counted) {
  return put_along(c.filled(DType::I64, 0, {bins}), 0, index,
                   broadcast(counted.to(DType::I64), {index.numel()}), Op::Add);
}

// Returns the bags' values, each index's bag, each bag's size, and the row of each maximum.
Values embedding_bag(Call& c) {
  const Value table = widen(c.stored("weight"));
  const Value indices = flatten(c.stored("indices").to(DType::I64));
  const Value offsets = c.stored("offsets").to(DType::I64);
  const int64_t count = indices.numel();
  const int64_t bags = c.result().sizes[0];
  const int64_t mode = c.integer("mode");
  if (offsets.numel() > 0) check(ne(narrow(offsets, 0, 0, 1), 0) | (offsets > count));

  const Value yes = constant(c.graph, DType::Bool, 1);
  const Value bag = narrow(scan(tally(c, count + 1, offsets, yes), Op::Add, 0), 0, 0, count) - 1;
  const Value used = ne(indices, c.integer("padding_idx")) & (bag < bags);
  const Value sizes = tally(c, bags, bag, used);
  const Value row_used = unsqueeze(used, 1);
  const auto combine = [&](Value values, double start, Op op) {
    return put_along(broadcast(like(values, start), c.result().sizes), 0, bag,
                     where(row_used, values, start), op);
  };
  Value rows = take_along(table, 0, indices);
  if (c.has("per_sample_weights"))
    rows = rows * unsqueeze(c.stored("per_sample_weights").to(rows.dtype()), 1);

  Values results{{}, bag, sizes, sizes};
  if (mode == kBagMax) {
    const Value filled = unsqueeze(sizes > 0, 1);
    const Value largest = combine(rows, -kInfinity, Op::Max);
    const Value place =
        where(eq(rows, take_along(largest, 0, bag)), c.positions(count, 0, 2), count);
    const Value first = combine(place, static_cast<double>(count), Op::Min);
    results[0] = where(filled, largest, 0);
    results[3] = where(filled, gather(indices, {first}, {-1}, first.shape()), 0);
  } else {
    results[0] = combine(rows, 0, Op::Add);
    if (mode == kBagMean)
      results[0] = results[0] / unsqueeze(maximum(sizes, 1), 1).to(rows.dtype());
  }
  // Eager sizes the last three by which of its paths it took, and leaves spare elements unset.
  for (int i = 1; i < 4; ++i) {
    const int64_t spare = c.result(i).numel() - results[i].numel();
    if (spare != 0) results[i] = pad_or_crop(flatten(results[i]), like(bag, 0), {0}, {spare});
  }
  return results;
}

}  // namespace

void add_embedding(Registry& r) {
  r.add({"embedding"}, [](Call& c) {
     const Value indices = c.stored("indices").to(DType::I64);
     return gather(c.stored("weight"), {unsqueeze(indices, indices.rank())}, {-1, indices.rank()},
                   c.result().sizes);
   }).requiring(rows_exist);
  r.add({"embedding_dense_backward"}, [](Call& c) {
    const Value indices = flatten(c.stored("indices").to(DType::I64));
    const Dims& shape = c.result().sizes;
    Value grad = reshape(c["grad_output"], {indices.numel(), shape[1]});
    if (c.flag("scale_grad_by_freq")) {
      const Value uses = take_along(tally(c, shape[0], indices, like(indices, 1)), 0, indices);
      grad = grad / unsqueeze(uses, 1).to(grad.dtype());
    }
    if (c.integer("padding_idx") >= 0)
      grad = where(unsqueeze(eq(indices, c.integer("padding_idx")), 1), 0, grad);
    return put_along(broadcast(like(grad, 0), shape), 0, indices, grad, Op::Add);
  });
  r.add({"_embedding_bag", "_embedding_bag_forward_only"}, embedding_bag)
      .requiring(rows_exist)
      .checked();
}

}  // namespace lazuli::lower
