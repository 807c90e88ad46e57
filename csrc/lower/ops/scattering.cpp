// Writing by index.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

Op combiner(const std::string& reduce) {
  if (reduce == "prod" || reduce == "multiply") return Op::Mul;
  if (reduce == "amax") return Op::Max;
  return reduce == "amin" ? Op::Min : Op::Add;
}

// `index` broadcasts to the shape of `updates`.
Value scatter_along(Call& c, Value index, Value updates, Op combine) {
  Value base = at_least_1d(c.stored("self"));
  if (updates.numel() == 0) return base;
  const int64_t dim = c.dim("dim", base.rank());
  const Dims follows = indexing(base.rank(), dim);
  const auto put = [&](Value into, Value what, Op how) {
    return scatter(into, broadcast(what, updates.shape()), {index}, follows, how);
  };
  updates = updates.to(base.dtype());
  if (combine == ir::kReplace) return put(base, updates, combine);

  const bool averages = c.text("reduce") == "mean";
  if (combine == Op::Add || combine == Op::Mul) base = widen(base);
  const bool includes_self = !c.has("include_self") || c.flag("include_self");
  if (!includes_self)
    base = put(base, constant_word(c.graph, base.dtype(), identity(combine, base.dtype())),
               ir::kReplace);
  base = put(base, updates.to(base.dtype()), combine);
  if (!averages) return base;
  Value count =
      put(broadcast(like(base, includes_self ? 1 : 0), base.shape()), like(base, 1), Op::Add);
  count = where(eq(count, 0), 1, count);
  return is_float(base.dtype()) ? base / count
                                : base / count - ((base % count) < 0).to(base.dtype());
}

Value scatter_elements(Call& c, Op combine) {
  const Value index = at_least_1d(c.stored("index").to(DType::I64));
  if (index.numel() == 0) return c.stored("self");
  const Value updates = c.has("src")
                            ? slice(at_least_1d(c.stored("src")), Box::whole(index.shape()))
                            : broadcast(c.stored("value"), index.shape());
  return scatter_along(c, index, updates, combine);
}

// Eager rounds a 16-bit total only once. Here, only the slices that are added to are widened.
Value add_to_few_slices(Call& c, Value base, int64_t dim, Value index, Value updates) {
  const Value sums = sums_by_index(c, widen(take_along(base, dim, index)), dim, index,
                                   base.size(dim), widen(updates.to(base.dtype())));
  return put_along(base, dim, index, sums.to(base.dtype()), ir::kReplace);
}

// For the index_* operators, whose index is a vector along `dim`.
Value scatter_slices(Call& c, Value updates, Op combine) {
  const Dims shape = at_least_1d(c.stored("self")).shape();
  const int64_t dim = c.dim("dim", length(shape));
  const Value index = along(wrap_index(c.stored("index"), shape[dim]), dim, length(shape));
  const Dims wanted = with_size(shape, dim, index.numel());
  updates =
      updates.numel() == product(wanted) ? reshape(updates, wanted) : broadcast(updates, wanted);
  // The few slices are moved about four times, and a widened array twice.
  const Value base = at_least_1d(c.stored("self"));
  if (combine == Op::Add && widened(base.dtype()) != base.dtype() && updates.numel() > 0 &&
      2 * updates.numel() < base.numel()) {
    return add_to_few_slices(c, base, dim, flatten(index), updates);
  }
  return scatter_along(c, index, updates, combine);
}

// Bins are found with eager's arithmetic, so that a value on an edge falls to the same side.
Value histogram(Call& c) {
  const Value x = flatten(c.stored("self"));
  const int64_t bins = c.integer("bins");
  Value low = like(x, c.fixed("min"));
  Value high = like(x, c.fixed("max"));
  if (c.fixed("min") == c.fixed("max") && x.numel() > 0) {
    low = reduce(x, Op::Min, {0});
    high = reduce(x, Op::Max, {0});
  }
  check(~(low <= high) | isinf(low) | isinf(high));
  const Value margin = eq(low, high).to(x.dtype());
  low = low - margin;
  high = high + margin;
  const Value inside = (x >= low) & (x <= high);
  const Value bin = where(inside, (x - low) * bins / (high - low), 0).to(DType::I64);
  return put_along(c.filled(DType::I64, 0, {bins}), 0, minimum(bin, bins - 1),
                   inside.to(DType::I64), Op::Add);
}

}  // namespace

void add_scattering(Registry& r) {
  const auto add = [&](const char* family, auto build) {
    r.add({family}, build).requiring([](const Signature& call) {
      return indices_below(call["index"], size_at_dim(call), call.op->family == "index_fill");
    });
  };
  add("scatter", [](Call& c) {
    return scatter_elements(c, c.has("reduce") ? combiner(c.text("reduce")) : ir::kReplace);
  });
  add("scatter_add", [](Call& c) { return scatter_elements(c, Op::Add); });
  add("scatter_reduce", [](Call& c) { return scatter_elements(c, combiner(c.text("reduce"))); });
  add("index_copy", [](Call& c) { return scatter_slices(c, c.stored("source"), ir::kReplace); });
  add("index_fill", [](Call& c) { return scatter_slices(c, c.stored("value"), ir::kReplace); });
  add("index_reduce",
      [](Call& c) { return scatter_slices(c, c.stored("source"), combiner(c.text("reduce"))); });
  add("index_add", [](Call& c) {
    return scatter_slices(c, c.is_one("alpha") ? c["source"] : c["source"] * c["alpha"], Op::Add);
  });

  r.add({"histc"}, histogram)
      .when([](const Signature& call) { return call["self"].layout.item_bytes() >= 4; })
      .checked();

  r.add({"put"}, [](Call& c) {
     const Value source = flatten(c.stored("source"));
     const Value base = widen_if_smaller(c.stored("self"), source.numel());
     const Value index = flatten(wrap_index(c.stored("index"), base.numel()));
     const Op combine = c.flag("accumulate") ? Op::Add : ir::kReplace;
     if (!flattens_much_to_reach_little(c.signature))
       return put_along(flatten(base), 0, index, source.to(base.dtype()), combine);
     return scatter(base, source.to(base.dtype()), unravel(index, base.shape()),
                    Dims(base.rank(), -1), combine);
   }).requiring([](const Signature& call) {
    return indices_below(call["index"], call["self"].layout.numel(), true);
  });

  r.add({"masked_scatter"}, [](Call& c) {
     const auto spread = [&](Name name) {
       return flatten(broadcast(c.stored(name), c.result().sizes));
     };
     const Value mask = spread("mask").to(DType::Bool);
     const Value taken = scan(mask.to(DType::I64), Op::Add, 0);
     const Value source = flatten(c.stored("source"));
     check(taken > source.numel());
     return where(mask, take_along(source, 0, taken - 1), spread("self"));
   }).checked();
}

}  // namespace lazuli::lower
