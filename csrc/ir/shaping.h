// Small compositions of primitives that lowerings and passes share.
#pragma once

#include <limits>

#include "ir/value.h"

namespace lazuli::ir {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

inline Value widen(Value x) { return x.to(widened(x.dtype())); }
inline Dims all_dims(Value x) { return range(0, x.rank()); }
inline Value sum(Value x, const Dims& dims) { return reduce(x, Op::Add, dims); }

inline Dims with_size(Dims shape, int64_t dim, int64_t size) {
  shape[dim] = size;
  return shape;
}

inline Value unsqueeze(Value x, int64_t dim) {
  Dims shape = x.shape();
  shape.insert(shape.begin() + dim, 1);
  return reshape(x, shape);
}

// A vector, laid along one dimension of an array of this rank.
inline Value along(Value vector, int64_t dim, int rank) {
  return reshape(vector, with_size(Dims(rank, 1), dim, vector.numel()));
}

inline Box box_along(const Dims& shape, int64_t dim, int64_t start, int64_t size,
                     int64_t step = 1) {
  Box box = Box::whole(shape);
  box.starts[dim] = start;
  box.sizes[dim] = size;
  box.steps[dim] = step;
  return box;
}

inline Value narrow(Value x, int64_t dim, int64_t start, int64_t size, int64_t step = 1) {
  return slice(x, box_along(x.shape(), dim, start, size, step));
}

inline Value move_dim(Value x, int64_t from, int64_t to) {
  Dims order = all_dims(x);
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  return permute(x, order);
}

// Swaps the last two dimensions.
inline Value transposed(Value x) { return move_dim(x, x.rank() - 1, x.rank() - 2); }

}  // namespace lazuli::ir
