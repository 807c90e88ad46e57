// Operators that rearrange elements in a way that sizes alone decide.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

Value cat(Call& c, bool stacks) {
  const int rank = c.result().rank();
  const int64_t dim = c.dim("dim", rank);
  Values parts;
  for (const Value part : c.list("tensors")) {
    if (part.numel() > 0)
      parts.push_back((stacks ? unsqueeze(part, dim) : part).to(c.result_type()));
  }
  return concat(parts, dim);
}

Value roll(Value x, int64_t dim, int64_t shift) {
  const int64_t size = x.size(dim);
  shift = (shift % size + size) % size;
  return concat({narrow(x, dim, size - shift, shift), narrow(x, dim, 0, size - shift)}, dim);
}

// Writes `part` where the call's slice or select arguments point.
Value embed(Call& c, Value base, Value part) {
  const int64_t dim = c.dim("dim", base.rank());
  const bool selects = c.has("index");
  int64_t start = selects ? c.integer("index") : c.has("start") ? c.integer("start") : 0;
  if (start < 0) start = std::max<int64_t>(start + base.size(dim), 0);
  if (selects) part = unsqueeze(part, dim);
  const Box box =
      box_along(base.shape(), dim, start, part.size(dim), selects ? 1 : c.integer("step"));
  return update(base, part.to(base.dtype()), box);
}

// Writes a view of a copy of `self`; as_strided addresses the whole storage, as it does in eager.
Value as_strided_scatter(Call& c) {
  const Argument& self = c.signature["self"];
  Storage copy = c.storage_of(self);
  const trace::Layout view{self.layout.dtype, c.ints("size"), c.ints("stride")};
  const Offset offset =
      c.has("storage_offset") ? Offset{c.integer("storage_offset")} : c.offset_of(self);
  copy.write(view, offset, c.stored("src").to(c.result_type()));
  return copy.read(self.layout, c.offset_of(self));
}

Value embed_diagonal(Call& c, Value base, Value diagonal) {
  const int rank = base.rank();
  const int64_t offset = c.integer("offset");
  const std::array dims{c.dim("dim1", rank), c.dim("dim2", rank)};
  Dims follows;
  Values indices;
  for (int64_t dim = 0, next = 0; dim < rank; ++dim) {
    follows.push_back(contains(dims, dim) ? -1 : next++);
    if (follows.back() >= 0) continue;
    indices.push_back(iota(c.graph, diagonal.size(-1)) +
                      std::max<int64_t>(dim == dims[0] ? -offset : offset, 0));
  }
  return scatter(base, diagonal.to(base.dtype()), indices, follows, ir::kReplace);
}

Value zeros_like_result(Call& c) { return c.filled(c.result_type(), 0, c.result().sizes); }

Value triangle(Call& c, bool upper) {
  const Value x = c.stored("self");
  const Value above = iota(c.graph, x.size(-1)) - c.positions(x.size(-2), 0, 2);
  return where(upper ? above >= c.stored("diagonal") : above <= c.stored("diagonal"), x, 0);
}

// Views the array as [the rest, sizes...], and reorders that.
Value shuffle(Value x, const Dims& sizes, const Dims& order) {
  const int64_t leading = x.numel() / product(sizes);
  return permute(reshape(x, joined({leading}, sizes)), order);
}

}  // namespace

void add_shaping(Registry& r) {
  r.add({"cat"}, [](Call& c) { return cat(c, false); });
  r.add({"stack"}, [](Call& c) { return cat(c, true); });
  r.add({"constant_pad_nd"}, [](Call& c) {
    const Value x = c.stored("self");
    const Dims& amounts = c.ints("pad");
    Dims before(x.rank(), 0);
    Dims after(x.rank(), 0);
    for (int i = 0; i < length(amounts); ++i)
      (i % 2 == 0 ? before : after)[x.rank() - 1 - i / 2] = amounts[i];
    return pad_or_crop(x, c.stored("value").to(x.dtype()), before, after);
  });
  r.add({"flip"}, [](Call& c) {
    Value x = c.stored("self");
    if (c.ints("dims").empty()) return x;
    for (const int64_t dim : c.dims("dims", x.rank())) x = flip(x, dim);
    return x;
  });
  r.add({"roll"}, [](Call& c) {
    Value x = c.stored("self");
    const Dims& dims = c.ints("dims");
    if (dims.empty() || x.rank() == 0) return roll(flatten(x), 0, c.ints("shifts")[0]);
    for (int i = 0; i < length(dims); ++i)
      x = roll(x, (dims[i] + x.rank()) % x.rank(), c.ints("shifts")[i]);
    return x;
  });
  r.add({"repeat"}, [](Call& c) {
    const Dims& repeats = c.ints("repeats");
    const Dims sizes = joined(Dims(repeats.size() - c.sizes("self").size(), 1), c.sizes("self"));
    Dims once;
    Dims many;
    for (int i = 0; i < length(sizes); ++i) {
      once.append({1, sizes[i]});
      many.append({repeats[i], sizes[i]});
    }
    return broadcast(reshape(c.stored("self"), once), many);
  });
  r.add({"triu"}, [](Call& c) { return triangle(c, true); });
  r.add({"tril"}, [](Call& c) { return triangle(c, false); });
  r.add({"slice_scatter", "select_scatter"},
        [](Call& c) { return embed(c, c.stored("self"), c.stored("src")); });
  r.add({"slice_backward", "select_backward"},
        [](Call& c) { return embed(c, zeros_like_result(c), c.stored("grad_output")); });
  r.add({"as_strided_scatter"}, as_strided_scatter);
  r.add({"diagonal_scatter"},
        [](Call& c) { return embed_diagonal(c, c.stored("self"), c.stored("src")); });
  r.add({"diagonal_backward"},
        [](Call& c) { return embed_diagonal(c, zeros_like_result(c), c.stored("grad_output")); });
  r.add({"diag_embed"},
        [](Call& c) { return embed_diagonal(c, zeros_like_result(c), c.stored("self")); });
  r.add({"pixel_shuffle"}, [](Call& c) {
    const Value x = c.stored("self");
    const int64_t k = c.integer("upscale_factor");
    return shuffle(x, {k, k, x.size(-2), x.size(-1)}, {0, 3, 1, 4, 2});
  });
  r.add({"pixel_unshuffle"}, [](Call& c) {
    const Value x = c.stored("self");
    const int64_t k = c.integer("downscale_factor");
    return shuffle(x, {x.size(-2) / k, k, x.size(-1) / k, k}, {0, 2, 4, 1, 3});
  });
  r.add({"channel_shuffle"}, [](Call& c) {
    const Value x = c.stored("self");
    const int64_t groups = c.integer("groups");
    return shuffle(x, {groups, x.size(1) / groups, x.numel() / x.size(0) / x.size(1)},
                   {0, 2, 1, 3});
  });
}

}  // namespace lazuli::lower
