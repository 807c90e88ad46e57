// Gathers, scatters and windows.
#include "base/text.h"
#include "stablehlo/builder.h"

namespace lazuli::stablehlo {
namespace {

// How the points of a space address an array. A dimension of the space that no index varies along
// becomes a window, so that XLA moves whole rows; the others are the batch.
struct Addressing {
  Tensor array;
  Tensor indices;
  Dims order;    // The space's batch dimensions, then its windows.
  Dims windows;  // Positions in `order`.
  Dims indexed;  // Dimensions of the array.
  // Dimensions of the array, and of the batch, that run together. The partitioner can split those.
  Dims paired, partners;
  Dims slice_sizes;

  Addressing(Builder& b, Tensor x, DimsRef follows, const Tensors& given, const Dims& space)
      : array(std::move(x)) {
    const int rank = length(space);
    Dims is_window(rank);
    for (int dim = 0; dim < rank; ++dim) {
      is_window[dim] = std::ranges::count(follows, dim) == 1;
      for (const Tensor& index : given) {
        const int at = dim - rank + index.rank();
        if (at >= 0 && index.shape[at] != 1) is_window[dim] = 0;
      }
      if (is_window[dim] == 0) order.push_back(dim);
    }
    const Dims batch = order;
    const Dims column = joined(pick(space, batch), Dims{1});
    Tensors columns;
    for (int i = 0, next = 0; i < array.rank(); ++i) {
      const bool sliced = follows[i] >= 0 && is_window[follows[i]] != 0;
      slice_sizes.push_back(sliced ? space[follows[i]] : 1);
      if (sliced) {
        windows.push_back(length(order));
        order.push_back(follows[i]);
        continue;
      }
      const int64_t partner = std::ranges::find(batch, follows[i]) - batch.begin();
      if (follows[i] >= 0 && array.shape[i] == space[follows[i]] && !contains(partners, partner)) {
        paired.push_back(i);
        partners.push_back(partner);
        continue;
      }
      indexed.push_back(i);
      if (follows[i] >= 0) {
        columns.push_back(b.iota(column, partner));
        continue;
      }
      const Tensor& index = given[next++];
      const Tensor inside = b.op("clamp", {b.integer(0), index, b.integer(array.shape[i] - 1)},
                                 DType::I64, index.shape);
      const Dims sizes = pick(joined(Dims(rank - index.rank(), 1), index.shape), batch);
      columns.push_back(b.broadcast(b.reshape(inside, joined(sizes, Dims{1})), column));
    }
    if (columns.empty()) {  // There has to be an index.
      indexed.push_back(array.rank());
      slice_sizes.push_back(1);
      array = b.reshape(array, joined(array.shape, Dims{1}));
      columns.push_back(b.integer(0, column));
    }
    indices = b.concat(columns, length(batch));
    // XLA's partitioner takes them to be so.
    if (std::ranges::max(array.shape) <= INT32_MAX) indices = b.convert(indices, DType::I32);
  }

  // The fields of the dimension numbers, under the names that one of the two operations uses.
  [[nodiscard]] std::string numbers(const char* window, const char* dropped, const char* of_array,
                                    const char* of_indices, const char* map) const {
    return str(window, " = ", list_of(windows), ", ", dropped, " = ", list_of(indexed), ", ",
               of_array, "_batching_dims = ", list_of(paired), ", ", of_indices,
               "_indices_batching_dims = ", list_of(partners), ", ", map, " = ", list_of(indexed),
               ", index_vector_dim = ", indices.rank() - 1);
  }
};

// The partitioner may split one of the dimensions that run together, or any if there are none.
Tensor evenly(Builder& b, const Tensor& x, const Dims& together = {}) {
  return b.evenly(x, together.empty() ? range(0, x.rank()) : Dims{together[0]});
}

Tensor take(Builder& b, const Tensor& x, DimsRef follows, const Tensors& indices,
            const Dims& shape) {
  if (x.numel() == 0) return b.constant(x.dtype, 0, shape);
  const Addressing at(b, x, follows, indices, shape);
  const Tensor taken = b.op(
      "gather", {evenly(b, at.array), evenly(b, at.indices)}, x.dtype, pick(shape, at.order),
      str("dimension_numbers = #stablehlo.gather<",
          at.numbers("offset_dims", "collapsed_slice_dims", "operand", "start", "start_index_map"),
          ">, slice_sizes = ", array_of(at.slice_sizes)));
  return b.transpose(evenly(b, taken), inverse(at.order));
}

}  // namespace

Tensor gather(Builder& b, const ir::Node& node, const Tensors& x) {
  return take(b, x[0], node.attrs, {x.begin() + 1, x.end()}, node.shape);
}

Tensor scatter(Builder& b, const ir::Node& node, const Tensors& x) {
  if (x[1].numel() == 0) return x[0];
  const Addressing at(b, x[0], ir::Graph::part(node, 0, node.rank()), {x.begin() + 2, x.end()},
                      x[1].shape);
  // With more of them split, it would mix up the shards.
  const Tensor updates = evenly(b, b.transpose(x[1], at.order), at.partners);
  const Tensor result =
      b.op("scatter", {evenly(b, at.array, at.paired), evenly(b, at.indices, at.partners), updates},
           node.dtype, at.array.shape,
           str("scatter_dimension_numbers = #stablehlo.scatter<",
               at.numbers("update_window_dims", "inserted_window_dims", "input", "scatter",
                          "scatter_dims_to_operand_dims"),
               ">"),
           b.combiner(static_cast<Op>(node.attrs[node.rank()]), node.dtype));
  return b.reshape(evenly(b, result, at.paired), node.shape);
}

Tensor window(Builder& b, const ir::Node& node, const Tensor& x) {
  // XLA fuses slices into their readers, but compiles each of them.
  constexpr int64_t kMostSlices = 8;
  const int64_t dim = node.attrs[0];
  const int64_t taps = node.shape.back();
  const Dims sizes(node.shape.begin(), node.shape.end() - 1);
  if (taps <= kMostSlices) {
    Dims starts(x.rank(), 0);
    Dims steps(x.rank(), 1);
    steps[dim] = node.attrs[1];
    Tensors parts;
    for (int64_t tap = 0; tap < taps; ++tap, starts[dim] += node.attrs[2]) {
      parts.push_back(b.reshape(b.slice(x, starts, sizes, steps), joined(sizes, Dims{1})));
    }
    return b.concat(parts, x.rank());
  }
  Dims shape(node.rank(), 1);
  shape[dim] = sizes[dim];
  shape.back() = taps;
  const auto scaled = [&](int64_t along, int64_t by) {
    return b.map("multiply", {b.iota(shape, along), b.integer(by, shape)});
  };
  Dims follows = range(0, x.rank());
  follows[dim] = -1;
  const Tensor index = b.map("add", {scaled(dim, node.attrs[1]), scaled(x.rank(), node.attrs[2])});
  return take(b, x, follows, {index}, node.shape);
}

}  // namespace lazuli::stablehlo
