// Operators over sliding windows of a fixed size: pooling, im2col and their gradients.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// Windows over the last dimensions of an array.
struct Windows {
  Windows(Call& c, const Dims& input, int dims)
      : dims(dims),
        sizes(input.end() - dims, input.end()),
        kernel(c.ints("kernel_size", dims)),
        strides(c.ints("stride").empty() ? kernel : c.ints("stride", dims)),
        padding(c.ints("padding", dims)),
        dilations(c.has("dilation") ? c.ints("dilation", dims) : Dims(dims, 1)) {
    for (int i = 0; i < dims; ++i)
      counts.push_back((sizes[i] + 2 * padding[i] - span(i)) / strides[i] + 1);
  }

  // With ceil_mode there may be more windows; the pooled array knows.
  Windows& as_many_as(const Dims& pooled) {
    counts.assign(pooled.end() - dims, pooled.end());
    return *this;
  }

  [[nodiscard]] int64_t span(int i) const { return (kernel[i] - 1) * dilations[i] + 1; }
  [[nodiscard]] int64_t reach(int i) const { return (counts[i] - 1) * strides[i] + span(i); }
  [[nodiscard]] Dims tap_dims(Value windows) const {
    return range(windows.rank() - dims, windows.rank());
  }

  // [..., sizes...] as [..., counts..., kernel...]
  [[nodiscard]] Value of(Value x, Value fill) const {
    const int first = x.rank() - dims;
    Dims before(x.rank(), 0);
    Dims after(x.rank(), 0);
    for (int i = 0; i < dims; ++i) {
      before[first + i] = padding[i];
      after[first + i] = reach(i) - sizes[i] - padding[i];
    }
    x = pad_or_crop(x, fill, before, after);
    for (int i = 0; i < dims; ++i) x = window(x, first + i, kernel[i], strides[i], dilations[i]);
    return x;
  }

  // The reverse: adds each tap to the element that it came from.
  [[nodiscard]] Value sum_back(Value taps) const {
    const int first = taps.rank() - 2 * dims;
    Dims shape = taps.shape();
    shape.resize(first + dims);
    Dims follows = range(0, first);
    Values indices;
    Box inside = Box::whole(shape);
    for (int i = 0; i < dims; ++i) {
      shape[first + i] = std::max(reach(i), sizes[i] + padding[i]);
      const auto position = [&](int dim) {
        return along(iota(taps.graph(), taps.size(dim)), dim, taps.rank());
      };
      indices.push_back(position(first + i) * strides[i] +
                        position(first + dims + i) * dilations[i]);
      follows.push_back(-1);
      inside.starts[first + i] = padding[i];
      inside.sizes[first + i] = sizes[i];
    }
    return slice(scatter(broadcast(like(taps, 0), shape), taps, indices, follows, Op::Add), inside);
  }

  int dims;
  Dims sizes, kernel, strides, padding, dilations, counts;
};

Values max_pool(Call& c, int dims) {
  const Value x = c["self"];
  const Windows w = Windows(c, x.shape(), dims).as_many_as(c.result().sizes);
  const Value taps = w.of(x, constant_word(c.graph, x.dtype(), identity(Op::Max, x.dtype())));
  const Value largest = reduce(taps, Op::Max, w.tap_dims(taps));
  // Eager reports the first maximum, or the last NaN; a NaN's position is negated to come first.
  const int64_t plane = product(w.sizes);
  const Value cells =
      reshape(iota(c.graph, plane), w.sizes).to(plane < INT32_MAX ? DType::I32 : DType::I64);
  const Value position = w.of(cells, like(cells, plane));
  const Value rank = where(isnan(taps), ~position, where(eq(taps, largest), position, plane));
  const Value best = reduce(rank, Op::Min, w.tap_dims(taps));
  return {largest, where(best < 0, ~best, best)};
}

// Sends each gradient to the cell that `indices` names in its plane.
Value scatter_to_planes(Call& c, Value values, int dims, Op combine) {
  const Dims& shape = c.result().sizes;
  const Dims leading(shape.begin(), shape.end() - dims);
  const auto planes = [&](Value x) {
    return reshape(x, joined(leading, Dims{x.numel() / product(leading)}));
  };
  const Value zeros = planes(broadcast(like(values, 0), shape));
  return scatter(zeros, planes(values), {planes(c.stored("indices"))},
                 indexing(zeros.rank(), zeros.rank() - 1), combine);
}

// What each window's sum is divided by.
Value divisor(Call& c, const Windows& w) {
  if (c.has("divisor_override")) return c.number(c.integer("divisor_override"));
  Value count = constant(c.graph, DType::I64, 1);
  for (int i = 0; i < w.dims; ++i) {
    const int64_t margin = c.flag("count_include_pad") ? w.padding[i] : 0;
    if (margin == w.padding[i] && w.reach(i) <= w.sizes[i] + 2 * margin) {
      count = count * w.kernel[i];
      continue;
    }
    const Value start = c.positions(w.counts[i], i, w.dims) * w.strides[i] - w.padding[i];
    count = count * (minimum(start + w.kernel[i], w.sizes[i] + margin) - maximum(start, -margin));
  }
  return count.to(widened(c.common()));
}

Value average_pool(Call& c, int dims) {
  const Value x = c["self"];
  const Windows w = Windows(c, x.shape(), dims).as_many_as(c.result().sizes);
  const Value taps = w.of(x, like(x, 0));
  return reshape(sum(taps, w.tap_dims(taps)), c.result().sizes) / divisor(c, w);
}

Value average_pool_backward(Call& c, int dims) {
  const Dims& pooled = c.sizes("grad_output");
  const Windows w = Windows(c, c.sizes("self"), dims).as_many_as(pooled);
  const Value share = reshape(c["grad_output"] / divisor(c, w), joined(pooled, Dims(dims, 1)));
  const Value taps = broadcast(share, joined(pooled, w.kernel));
  Dims tiled = pooled;
  Dims order = range(0, length(pooled) - dims);
  for (int i = 0, dim = length(order); i < dims; ++i, ++dim) {
    tiled[dim] *= w.kernel[i];
    order.append({dim, dim + dims});
  }
  // Windows that tile the input need no additions.
  if (w.kernel == w.strides && w.padding == Dims(dims, 0) && tiled == c.result().sizes)
    return permute(taps, order);
  return w.sum_back(taps);
}

// [..., counts, kernel] to [..., kernel, counts], or back.
Value swap_taps(Value x) {
  const int first = x.rank() - 4;
  return permute(x, joined(range(0, first), Dims{first + 2, first + 3, first, first + 1}));
}

}  // namespace

void add_pooling(Registry& r) {
  for (const int dims : {2, 3}) {
    const auto name = [&](const char* before, const char* after) {
      return before + std::to_string(dims) + after;
    };
    r.add({name("max_pool", "d_with_indices").c_str()},
          [dims](Call& c) { return max_pool(c, dims); });
    r.add({name("max_pool", "d_with_indices_backward").c_str(),
           name("adaptive_max_pool", "d_backward").c_str()},
          [dims](Call& c) { return scatter_to_planes(c, c["grad_output"], dims, Op::Add); });
    r.add({name("max_unpool", "d").c_str()}, [dims](Call& c) {
       return scatter_to_planes(c, c.stored("self"), dims, ir::kReplace);
     }).requiring([](const Signature& call) {
      return indices_below(call["indices"], product(call["output_size"].ints));
    });
    r.add({name("avg_pool", "d").c_str()}, [dims](Call& c) { return average_pool(c, dims); });
    r.add({name("avg_pool", "d_backward").c_str()},
          [dims](Call& c) { return average_pool_backward(c, dims); });
  }
  r.add({"im2col"}, [](Call& c) {
    const Value x = c.stored("self");
    return swap_taps(Windows(c, x.shape(), 2).of(x, like(x, 0)));
  });
  r.add({"col2im"}, [](Call& c) {
    const Dims& shape = c.result().sizes;
    const Windows w(c, shape, 2);
    return w.sum_back(swap_taps(
        reshape(c["self"], joined({shape.begin(), shape.end() - 2}, w.kernel, w.counts))));
  });
  r.add({"unfold_backward"}, [](Call& c) {
    const Value zeros = at_least_1d(broadcast(c.number(0), c.result().sizes));
    const int64_t dim = c.dim("dim", zeros.rank());
    const int64_t size = c.integer("size");
    const int64_t count = (zeros.size(dim) - size) / c.integer("step") + 1;
    const Value grad =
        reshape(c["grad_in"], joined(with_size(zeros.shape(), dim, count), Dims{size}));
    const Value index =
        c.positions(count, dim, grad.rank()) * c.integer("step") + iota(c.graph, size);
    return scatter(zeros, grad, {index}, indexing(zeros.rank(), dim), Op::Add);
  });
}

}  // namespace lazuli::lower
