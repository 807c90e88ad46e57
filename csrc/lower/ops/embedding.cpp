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

// Which bag each index of a call belongs to.
struct Bags {
  Bags(Call& c, int64_t bags)
      : indices(flatten(c.stored("indices").to(DType::I64))),
        offsets(c.stored("offsets").to(DType::I64)) {
    const int64_t count = indices.numel();
    const Value yes = constant(c.graph, DType::Bool, 1);
    bag = narrow(scan(tally(c, count + 1, offsets, yes), Op::Add, 0), 0, 0, count) - 1;
    const bool has_padding = c.integer("padding_idx") >= 0;
    used = has_padding ? ne(indices, c.integer("padding_idx")) : yes;
    // A last offset may leave indices over.
    if (offsets.numel() > bags) used = has_padding ? used & (bag < bags) : bag < bags;
    if (has_padding || bags == 0) {
      sizes = tally(c, bags, bag, used);
    } else {
      const Value ends =
          concat({offsets, c.filled(DType::I64, static_cast<double>(count), {1})}, 0);
      sizes = narrow(ends, 0, 1, bags) - narrow(ends, 0, 0, bags);
    }
  }

  // For an array with a row for each index.
  [[nodiscard]] Value where_used(Value rows, double otherwise) const {
    return where(used.rank() == 0 ? used : unsqueeze(used, 1), rows, otherwise);
  }

  Value indices, offsets, bag, used, sizes;
};

Value weighted_by_sample(Call& c, Value rows) {
  if (!c.has("per_sample_weights")) return rows;
  return rows * unsqueeze(flatten(c.stored("per_sample_weights")).to(rows.dtype()), 1);
}

// A table of zeros, with `rows` added where `indices` say. If it is of 16-bit floats and large,
// only the rows that are hit get a wide sum.
Value table_gradient(Call& c, Value indices, Value rows) {
  const Dims& shape = c.result().sizes;
  const int64_t count = indices.numel();
  if (rows.dtype() == c.result_type() || count == 0 || 2 * count > shape[0])
    return put_along(broadcast(like(rows, 0), shape), 0, indices, rows, Op::Add);
  const Value sums =
      sums_by_index(c, broadcast(like(rows, 0), rows.shape()), 0, indices, shape[0], rows);
  return put_along(c.filled(c.result_type(), 0, shape), 0, indices, sums.to(c.result_type()),
                   ir::kReplace);
}

// Returns the bags' values, each index's bag, each bag's size, and the row of each maximum.
Values embedding_bag(Call& c) {
  const Bags bags(c, c.result().sizes[0]);
  const Value indices = bags.indices;
  const Value bag = bags.bag;
  const Value sizes = bags.sizes;
  const int64_t count = indices.numel();
  const int64_t mode = c.integer("mode");
  if (bags.offsets.numel() > 0)
    check(ne(narrow(bags.offsets, 0, 0, 1), 0) | (bags.offsets > count));
  const auto combine = [&](Value values, double start, Op op) {
    return put_along(broadcast(like(values, start), c.result().sizes), 0, bag,
                     bags.where_used(values, start), op);
  };
  const Value rows = weighted_by_sample(c, widen(take_along(c.stored("weight"), 0, indices)));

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

// ATen has FBGEMM sum these in registers, where a scatter adds each row to memory.
bool has_large_plain_bags(const Signature& call) {
  constexpr int64_t kWorthACall = 1 << 14;
  const trace::Layout& table = call["weight"].layout;
  return call["mode"].ints[0] != kBagMax && call["padding_idx"].ints[0] < 0 &&
         table.dtype != c10::kDouble && table.rank() == 2 && table.strides[1] == 1 &&
         call["indices"].layout.numel() * table.sizes[1] >= kWorthACall;
}

Value embedding_bag_backward(Call& c) {
  Value grad = widen(c.stored("grad"));
  const Bags bags(c, grad.size(0));
  const Value sizes = unsqueeze(bags.sizes, 1);
  if (c.integer("mode") == kBagMax) {
    return scatter(broadcast(like(grad, 0), c.result().sizes), where(sizes > 0, grad, 0),
                   {c.stored("maximum_indices").to(DType::I64)}, indexing(2, 0), Op::Add);
  }
  if (c.integer("mode") == kBagMean) grad = grad / maximum(sizes, 1).to(grad.dtype());
  const Value rows = weighted_by_sample(c, take_along(grad, 0, bags.bag));
  return table_gradient(c, bags.indices, bags.where_used(rows, 0));
}

Value sample_weights_backward(Call& c) {
  const Value grad = widen(c.stored("grad"));
  const Bags bags(c, grad.size(0));
  const Value rows = widen(take_along(c.stored("weight"), 0, bags.indices));
  return bags.where_used(sum(rows * take_along(grad, 0, bags.bag), {1}), 0);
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
    return table_gradient(c, indices, grad);
  });
  r.add({"_embedding_bag", "_embedding_bag_forward_only"}, embedding_bag)
      .requiring(rows_exist)
      .slower_when(has_large_plain_bags)
      .checked();
  // Eager scales by the frequencies of other rows than the ones that it adds to.
  r.add({"_embedding_bag_backward"}, embedding_bag_backward).when([](const Signature& call) {
    return call["sparse"].ints[0] == 0 && call["scale_grad_by_freq"].ints[0] == 0;
  });
  r.add({"_embedding_bag_per_sample_weights_backward"}, sample_weights_backward);
}

}  // namespace lazuli::lower
