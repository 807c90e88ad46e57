#pragma once

#include "lower/helpers.h"

// The statistics behind `var`, `std` and the normalization layers.
namespace lazuli::lower {

struct Moments {
  Value center;
  Value squares;  // The sum of the squared distances from the center.
};

// One pass sums the distances from a guess at the center, and their squares; the first sum then
// takes the guess's error out of both results. So an offset costs no digits, and constant data has
// its own value as its center, and no spread.
inline Moments moments_around(Value guess, Value x, const Dims& dims) {
  const Value distance = x - guess;
  const Value total = sum(distance, dims);
  const Value squares = sum(square(distance), dims);
  const Value error = total / count_of(x, dims);
  // Finite data whose squares overflow has an infinite spread; the correction would make it NaN.
  const Value overflows = isinf(squares) & ~isinf(total);
  return {where(isinf(guess), guess, guess + error),
          where(overflows, squares, maximum(squares - total * error, 0))};
}

// In the type of `x`, which takes a pass of its own for the guess.
inline Moments moments(Value x, const Dims& dims) { return moments_around(mean(x, dims), x, dims); }

// In one pass, for a back end on which fp64 is slow. The guess is Tukey's ninther, a median of
// three medians of three. Rare outliers cannot move it, and common ones widen the spread as much.
inline Moments moments_in_one_pass(Value x, const Dims& dims) {
  if (x.numel() == 0) return moments(x, dims);
  // Nineteenths meet no period that is a power of two.
  const auto element = [&](int64_t i) {
    Box box = Box::whole(x.shape());
    for (const int64_t dim : dims) {
      box.starts[dim] = x.size(dim) * (2 * i + 1) / 19;
      box.sizes[dim] = 1;
    }
    return slice(x, box);
  };
  const auto median = [](const auto& nth) {
    const Value a = nth(0), b = nth(1), c = nth(2);
    return maximum(minimum(a, b), minimum(maximum(a, b), c));
  };
  const auto of_three = [&](int64_t i) {
    return median([&](int64_t k) { return element(i + 3 * k); });
  };
  return moments_around(median(of_three), x, dims);
}

// In fp64, where no square of a narrower type overflows or underflows. Its digits to spare let any
// element serve as the guess, so one pass is enough.
inline Moments moments_in_fp64(Value x, const Dims& dims) {
  if (x.dtype() == DType::F64 || x.numel() == 0) return moments(x.to(DType::F64), dims);
  Box first = Box::whole(x.shape());
  for (const int64_t dim : dims) first.sizes[dim] = 1;
  return moments_around(slice(x, first).to(DType::F64), x.to(DType::F64), dims);
}

}  // namespace lazuli::lower
