// Shapes, strides and orders of dimensions, as short vectors.
#pragma once

#include <llvm/ADT/SmallVector.h>

#include "base/numbers.h"

namespace lazuli {

template <class T, unsigned N = 4>
using Small = llvm::SmallVector<T, N>;
using Dims = Small<int64_t, 6>;

inline Dims to_dims(DimsRef values) { return {values.begin(), values.end()}; }

inline Dims range(int64_t begin, int64_t end) {
  Dims result(std::max<int64_t>(end - begin, 0));
  std::iota(result.begin(), result.end(), begin);
  return result;
}

template <class... Rest>
Dims joined(Dims first, const Rest&... rest) {
  (first.append(rest.begin(), rest.end()), ...);
  return first;
}

// result[i] = values[order[i]]
inline Dims pick(DimsRef values, DimsRef order) {
  Dims result;
  for (const int64_t index : order) result.push_back(values[index]);
  return result;
}

inline Dims inverse(DimsRef order) {
  Dims result(order.size());
  for (int i = 0; i < length(order); ++i) result[order[i]] = i;
  return result;
}

inline Dims row_major_strides(DimsRef shape) {
  Dims strides(shape.size(), 1);
  for (int i = length(shape) - 2; i >= 0; --i) strides[i] = strides[i + 1] * shape[i + 1];
  return strides;
}

// Strides of a dense array whose dimensions lie in `order`, outermost first.
inline Dims dense_strides(DimsRef shape, DimsRef order) {
  return pick(row_major_strides(pick(shape, order)), inverse(order));
}

// Positions from the largest stride to the smallest; equal strides keep their order.
inline Dims stride_order(DimsRef strides) {
  Dims order = range(0, length(strides));
  for (int i = 1; i < length(order); ++i) {
    for (int j = i; j > 0 && std::abs(strides[order[j]]) > std::abs(strides[order[j - 1]]); --j) {
      std::swap(order[j], order[j - 1]);
    }
  }
  return order;
}

// The number of elements from the first that a strided array touches to the last.
inline int64_t span_of(DimsRef sizes, DimsRef strides) {
  int64_t span = 1;
  for (int i = 0; i < length(sizes); ++i) {
    if (sizes[i] == 0) return 0;
    span += (sizes[i] - 1) * strides[i];
  }
  return span;
}

}  // namespace lazuli
