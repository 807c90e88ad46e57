#pragma once

#include <cmath>
#include <limits>
#include <numbers>

#include "ir/shaping.h"
#include "lower/call.h"
#include "lower/layouts.h"

// Small compositions of primitives that several families use.
namespace lazuli::lower {

using ir::box_along;
using ir::kInfinity;
using ir::with_size;

constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// The values of at::Reduction.
enum LossReduction : uint8_t { kNoReduction, kMean, kSum };

inline Value operand_of(Value x, int i) { return {x.graph(), x.node().operands[i]}; }
inline Value at_least_1d(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }
inline Value flatten(Value x) { return reshape(x, {x.numel()}); }

inline Value flip(Value x, int64_t dim) {
  return x.size(dim) <= 1 ? x : narrow(x, dim, x.size(dim) - 1, x.size(dim), -1);
}

// A negative amount crops.
inline Value pad_or_crop(Value x, Value fill, Dims before, Dims after) {
  Dims shape = x.shape();
  Box kept = Box::whole(shape);
  for (int i = 0; i < x.rank(); ++i) {
    kept.starts[i] = std::max<int64_t>(-before[i], 0);
    kept.sizes[i] -= kept.starts[i] + std::max<int64_t>(-after[i], 0);
    shape[i] += before[i] + after[i];
    before[i] = std::max<int64_t>(before[i], 0);
    after[i] = std::max<int64_t>(after[i], 0);
  }
  if (std::ranges::any_of(kept.sizes, [](int64_t size) { return size <= 0; }))
    return broadcast(fill, shape);
  return pad(slice(x, kept), fill, before, after);
}

inline int64_t count_of(Value x, const Dims& dims) { return product(pick(x.shape(), dims)); }
inline Value mean(Value x, const Dims& dims) { return sum(x, dims) / count_of(x, dims); }

inline Value sigmoid(Value x) { return 1 / (1 + exp(-x)); }
inline Value rsqrt(Value x) { return 1 / sqrt(x); }
inline Value isinf(Value x) { return eq(abs(x), kInfinity); }
inline Value sign(Value x) { return (x > 0).to(x.dtype()) - (x < 0).to(x.dtype()); }
inline Value signbit(Value x) {
  return reinterpret(x, ir::integer_of_size(size_of(x.dtype()))) < 0;
}
inline Value copysign(Value x, Value from) { return where(signbit(from), -abs(x), abs(x)); }
inline Value log_sigmoid(Value x) { return minimum(x, 0) - log1p(exp(-abs(x))); }

inline Value lerp(Value from, Value to, Value weight) {
  const Value near = abs(weight) < 0.5;
  return fma(where(near, weight, weight - 1), to - from, where(near, from, to));
}

// `follows` for a gather or scatter that indexes one dimension and keeps the others.
inline Dims indexing(int rank, int64_t dim) { return with_size(range(0, rank), dim, -1); }

// x[..., index[i], ...] for a vector of indices.
inline Value take_along(Value x, int64_t dim, Value index) {
  return gather(x, {along(index, dim, x.rank())}, indexing(x.rank(), dim),
                with_size(x.shape(), dim, index.numel()));
}

inline Value put_along(Value base, int64_t dim, Value index, Value updates, Op combine) {
  return scatter(base, updates, {along(index, dim, base.rank())}, indexing(base.rank(), dim),
                 combine);
}

// For each of a vector's indices below `size`, the last position that holds the same one.
inline Value last_positions(Call& c, Value index, int64_t size) {
  const int64_t count = index.numel();
  const Value positions = iota(c.graph, count);
  if (count * count > size) {
    const Value last = put_along(c.filled(DType::I64, 0, {size}), 0, index, positions, Op::Max);
    return take_along(last, 0, index);
  }
  const Value same = eq(along(index, 0, 2), along(index, 1, 2));
  return flatten(reduce(where(same, along(positions, 1, 2), 0), Op::Max, {1}));
}

// Each slice of `start` along `dim`, plus all slices of `updates` that have the same index.
inline Value sums_by_index(Call& c, Value start, int64_t dim, Value index, int64_t size,
                           Value updates) {
  const Value last = last_positions(c, index, size);
  return take_along(put_along(start, dim, last, updates, Op::Add), dim, last);
}

// The array that `updates` elements are to be added into. Eager rounds a 16-bit total after each.
// Widening is more accurate, but reads and writes the whole array, so it is for many updates.
inline Value widen_if_smaller(Value base, int64_t updates) {
  return base.numel() <= updates ? widen(base) : base;
}

// Requires that an argument holds indices into `size` elements.
inline std::vector<trace::Requirement> indices_below(const Argument& index, int64_t size,
                                                     bool wraps = false) {
  if (index.kind != Argument::Tensor) return {};
  return {{index.tensor, wraps ? -size : 0, size - 1}};
}

// Whether `take` or `put` would copy a tensor into order for a few of its elements.
inline bool flattens_much_to_reach_little(const Signature& call) {
  // Below this size the copy costs little, and above this share it costs less than the divisions.
  constexpr int64_t kFewestElements = 1 << 12;
  constexpr int64_t kElementsPerIndex = 16;
  const trace::Layout& self = call["self"].layout;
  return !is_row_major(self) && self.numel() >= kFewestElements &&
         self.numel() >= kElementsPerIndex * call["index"].layout.numel();
}

// The index in each dimension, as numpy.unravel_index gives it.
inline Values unravel(Value index, const Dims& shape) {
  Values indices;
  const Dims strides = row_major_strides(shape);
  for (int dim = 0; dim < length(shape); ++dim)
    indices.push_back(index / strides[dim] % shape[dim]);
  return indices;
}

// The size that the "dim" argument selects; 1 if there is no such dimension.
inline int64_t size_at_dim(const Signature& call, Name tensor = "self") {
  const Dims& sizes = call[tensor].layout.sizes;
  const int64_t dim = call["dim"].ints[0] + (call["dim"].ints[0] < 0 ? length(sizes) : 0);
  return dim >= 0 && dim < length(sizes) ? sizes[dim] : 1;
}

inline Value wrap_index(Value index, int64_t size) {
  index = index.to(DType::I64);
  return where(index < 0, index + size, index);
}

// Adds an elementwise operator. Its result is rounded to the common type before it goes to `out`.
template <class Build>
Lowering& pointwise(Registry& r, Registry::Names families, Build build, bool on_floats = false) {
  return r.add(families, [=](Call& c) {
    if (on_floats) c.promote_to_float();
    const Value value = build(c);
    return is_float(value.dtype()) && is_float(c.common()) ? value.to(c.common()) : value;
  });
}

// The same for one that turns integers into floats.
template <class Build>
Lowering& floating(Registry& r, Registry::Names families, Build build) {
  return pointwise(r, families, build, true);
}

}  // namespace lazuli::lower
