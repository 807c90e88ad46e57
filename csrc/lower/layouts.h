#pragma once

#include "trace/signature.h"

// The questions by which eager chooses between kernels that round differently.
namespace lazuli::lower {

// Whether it has no gaps, with its dimensions in this order from the outermost.
inline bool is_dense(const trace::Layout& layout, const Dims& order) {
  const Dims dense = dense_strides(layout.sizes, order);
  return std::ranges::all_of(order, [&](int64_t dim) {
    return layout.sizes[dim] == 1 || layout.strides[dim] == dense[dim];
  });
}

inline bool is_row_major(const trace::Layout& layout) {
  return is_dense(layout, range(0, layout.rank()));
}

inline bool is_channels_last(const trace::Layout& layout) {
  return is_dense(layout, joined({0}, range(2, layout.rank()), Dims{1}));
}

}  // namespace lazuli::lower
