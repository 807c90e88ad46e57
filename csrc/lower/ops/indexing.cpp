// Reading by index, and NumPy-style indexing both ways.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

bool is_mask(const Argument& index) {
  return index.layout.dtype == c10::kBool || index.layout.dtype == c10::kByte;
}

bool has_no_mask(const Signature& call) {
  return std::ranges::none_of(call["indices"].items, is_mask);
}

// x[indices]: the indices' common shape replaces their dimensions if those are adjacent, and
// otherwise goes first.
struct Selection {
  Selection(Call& c, const Dims& sizes) {
    Values given = c.list("indices");
    given.resize(sizes.size());
    Dims common;
    int64_t first = -1;
    bool adjacent = true;
    for (int dim = 0; dim < length(given); ++dim) {
      if (!given[dim]) continue;
      common = ir::broadcast_shapes(common, given[dim].shape());
      adjacent &= first < 0 || given[dim - 1];
      if (first < 0) first = dim;
    }
    const int64_t place = adjacent ? first : 0;
    for (int dim = 0; dim < length(given); ++dim) {
      if (dim == place) shape.append(common);
      follows.push_back(given[dim] ? -1 : length(shape));
      if (!given[dim]) shape.push_back(sizes[dim]);
    }
    const Dims trailing(shape.size() - place - common.size(), 1);
    for (int dim = 0; dim < length(given); ++dim) {
      if (!given[dim]) continue;
      indices.push_back(
          reshape(wrap_index(given[dim], sizes[dim]), joined(given[dim].shape(), trailing)));
    }
  }

  Values indices;
  Dims follows, shape;
};

std::vector<trace::Requirement> indices_fit(const Signature& call) {
  std::vector<trace::Requirement> all;
  const Dims& sizes = call["self"].layout.sizes;
  const std::vector<Argument>& indices = call["indices"].items;
  const auto is_empty = [](const Argument& index) {
    return index.present() && index.layout.numel() == 0;
  };
  if (!has_no_mask(call) || std::ranges::any_of(indices, is_empty) || contains(sizes, 0))
    return all;
  for (int dim = 0; dim < std::min(length(indices), length(sizes)); ++dim) {
    std::ranges::copy(indices_below(indices[dim], sizes[dim], true), std::back_inserter(all));
  }
  return all;
}

// x[mask] = number has no data-dependent shape.
bool fills_mask(const Signature& call) {
  const std::vector<Argument>& indices = call["indices"].items;
  return std::ranges::count_if(indices, &Argument::present) == 1 &&
         call["values"].layout.numel() == 1;
}

Value index_put(Call& c) {
  const bool adds = c.flag("accumulate");
  Value base = c.stored("self");
  Value values = c.stored("values").to(base.dtype());
  if (!has_no_mask(c.signature)) {
    const std::vector<Argument>& indices = c.signature["indices"].items;
    const auto at = std::ranges::find_if(indices, &Argument::present);
    const Value mask = c.read(*at).to(DType::Bool);
    const Dims trailing(base.rank() - (at - indices.begin()) - mask.rank(), 1);
    values = reshape(values, {});
    if (adds) values = (widen(base) + widen(values)).to(base.dtype());
    return where(reshape(mask, joined(mask.shape(), trailing)), values, base);
  }
  const Selection s(c, base.shape());
  Dims shape = values.shape();
  while (shape.size() > s.shape.size()) shape.erase(shape.begin());
  if (adds) base = widen_if_smaller(base, product(s.shape));
  values = broadcast(reshape(values.to(base.dtype()), shape), s.shape);
  return scatter(base, values, s.indices, s.follows, adds ? Op::Add : ir::kReplace);
}

// How many of the sorted values lie before each of x, by bisection.
Value search_sorted(Call& c, Value sorted, Value x) {
  const bool right = c.flag("right") || c.text("side") == "right";
  const int64_t size = sorted.size(-1);
  const int last = sorted.rank() - 1;
  Value count = c.filled(DType::I64, 0, x.shape());
  for (auto step = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size))); step > 0;
       step /= 2) {
    const Value pivot = gather(sorted, {count + (step - 1)}, indexing(last + 1, last), x.shape());
    const Value passed = ~(right ? pivot > x : pivot >= x) & (count + step <= size);
    count = where(passed, count + step, count);
  }
  return count;
}

}  // namespace

void add_indexing(Registry& r) {
  const auto index_fits = [](const Signature& call) {
    return indices_below(call["index"], size_at_dim(call));
  };
  r.add({"index_select"}, [](Call& c) {
     const Value x = at_least_1d(c.stored("self"));
     return take_along(x, c.dim("dim", x.rank()), c.stored("index").to(DType::I64));
   }).requiring(index_fits);
  r.add({"gather"}, [](Call& c) {
     const Value x = at_least_1d(c.stored("self"));
     const Value index = at_least_1d(c.stored("index").to(DType::I64));
     return gather(x, {index}, indexing(x.rank(), c.dim("dim", x.rank())), index.shape());
   }).requiring(index_fits);
  r.add({"take"}, [](Call& c) {
     const Value x = c.stored("self");
     const Value index = wrap_index(c.stored("index"), x.numel());
     if (!flattens_much_to_reach_little(c.signature)) return take_along(flatten(x), 0, index);
     return gather(x, unravel(index, x.shape()), Dims(x.rank(), -1), index.shape());
   }).requiring([](const Signature& call) {
    return indices_below(call["index"], call["self"].layout.numel(), true);
  });

  r.add({"index", "_unsafe_index"},
        [](Call& c) {
          const Selection s(c, c.sizes("self"));
          return gather(c.stored("self"), s.indices, s.follows, s.shape);
        })
      .when(has_no_mask)
      .requiring(indices_fit);
  r.add({"index_put", "_index_put_impl", "_unsafe_index_put"}, index_put)
      .when([](const Signature& call) { return has_no_mask(call) || fills_mask(call); })
      .requiring(indices_fit);

  // Beyond this many candidates, ATen's sort beats comparing with each.
  constexpr int64_t kMaxCandidates = 4096;
  r.add({"isin"}, [](Call& c) {
     const int rank = c.result().rank();
     const Value found =
         reduce(eq(unsqueeze(c["elements"], rank), flatten(c["test_elements"])), Op::Max, {rank});
     return c.flag("invert") ? ~found : found;
   }).when([](const Signature& call) {
    return call["elements"].present() && call["test_elements"].present() &&
           call["test_elements"].layout.numel() <= kMaxCandidates;
  });
  r.add({"bucketize"}, [](Call& c) { return search_sorted(c, c["boundaries"], c["self"]); });
  r.add({"searchsorted"}, [](Call& c) {
     return search_sorted(c, c["sorted_sequence"], c["self"]);
   }).when([](const Signature& call) { return !call["sorter"].present(); });
}

}  // namespace lazuli::lower
