// An fp32 matmul from 16-bit integers, where the program allows TF32's accuracy. Each row of a
// chunk of the depth gets a step that keeps its norm below the root of 2^31, so by Cauchy-Schwarz
// the sums are exact. The errors of that rounding follow the norms, where TF32's follow the terms.
// Both are known beforehand, so a guard leaves to fp32 each chunk that would be less true.
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

// The error grows with the root of a chunk's length. At this one it is 0.83 of TF32's.
constexpr int64_t kLongestChunk = 768;
constexpr double kLargestNorm = 46000, kLargestCode = 32767;
// The mean square of the relative error of a product of two numbers that are rounded to TF32.
constexpr double kTf32Variance = 2 * 2.1e-4 * 2.1e-4;
// These are expected errors, which leaves room below twice TF32's for what chance adds.
constexpr double kMostTimesTf32 = 1.5;
// Where fewer terms make up the sums, chance decides which rounding is the truer.
constexpr double kFewestTerms = 4;
// Between this and its reciprocal, no square of a row's largest element, nor of its step, is lost.
constexpr double kLargestPeak = 0x1p45;
constexpr double kLeastTotal = 0x1p-200;
// Added to this, a small float is rounded to the integer in the sum's low 16 bits.
constexpr double kRounder = 0x1.8p23;

// Arithmetic on lazy arrays, whose operands have one type.
struct Array {
  Builder* b;
  Expr e;

  [[nodiscard]] Array number(double value) const {
    const DType dtype = e.dtype();
    return {b, Expr::scalar_number(dtype, ir::convert(ir::to_word(value), DType::F64, dtype))};
  }
  [[nodiscard]] Array with(Op op, const Array& other) const {
    return {b, b->compute(op, is_comparison(op) ? DType::Bool : e.dtype(), e, other.e)};
  }
  [[nodiscard]] Array with(Op op, double other) const { return with(op, number(other)); }
  [[nodiscard]] Array apply(Op op) const { return as(op, e.dtype()); }
  [[nodiscard]] Array as(Op op, DType dtype) const { return {b, b->compute(op, dtype, e)}; }
  [[nodiscard]] Array wide() const { return as(Op::Convert, DType::F64); }
  [[nodiscard]] Array single() const { return as(Op::Convert, DType::F32); }
  Array operator+(const auto& other) const { return with(Op::Add, other); }
  Array operator-(const auto& other) const { return with(Op::Sub, other); }
  Array operator*(const auto& other) const { return with(Op::Mul, other); }
  Array operator/(const auto& other) const { return with(Op::Div, other); }

  [[nodiscard]] Array over(int dim, Op combine = Op::Add) const {
    Dims shape = e.shape;
    shape[dim] = 1;
    return {b, reduce(*b, e, combine, shape)};
  }
  [[nodiscard]] Array part(int64_t start, int64_t size) const {
    Array some = *this;
    b->narrow(some.e, 1, start, size);
    return some;
  }
  [[nodiscard]] Array stored() const {
    Array all = *this;
    b->realize(all.e);
    return all;
  }
};

// A chunk of an operand, as [rows, depth]. The right one's columns are rows here.
class Rounded {
 public:
  Rounded(const Array& x, Array by_depth)
      : first_(x.part(0, x.e.shape[1] / 2)),
        second_(x.part(x.e.shape[1] / 2, x.e.shape[1] / 2)),
        by_depth_(std::move(by_depth)) {
    squares_ = (x * x).over(1);
    peaks_ = x.apply(Op::Abs).over(1, Op::Max);
    means = (x.over(1) / static_cast<double>(x.e.shape[1])).stored();
    steps = (squares_.apply(Op::Sqrt) / kLargestNorm).with(Op::Max, peaks_ / kLargestCode).stored();
    factors_ = (steps.number(1) / steps.with(Op::Max, 1 / (kLargestPeak * kLargestNorm))).stored();
    all_squares_ = squares_.wide().over(0);
    all_steps_ = (steps.wide() * steps.wide()).over(0);
  }

  // Makes the words, each of an element from either half of the depth. Returns for each row whether
  // its errors against `other` would be too large.
  Array round_for(const Rounded& other) {
    const int64_t half = first_.e.shape[1];
    const Array total = other.all_squares_.with(Op::Max, kLeastTotal);
    const Array shares = (other.by_depth_ / total).single().stored();
    const Array terms =
        (first_ * first_ * shares.part(0, half) + second_ * second_ * shares.part(half, half))
            .over(1);
    const Array low = first_ * factors_;
    const Array high = second_ * factors_;
    const auto residue = [](const Array& x) { return x - (x + kRounder - kRounder); };
    drifts = ((residue(low) + residue(high)).over(1) * steps).stored();
    const auto bits = [](const Array& x) { return (x + kRounder).as(Op::Reinterpret, DType::I32); };
    words = bits(low).with(Op::And, 0xFFFF).with(Op::Or, bits(high) * 0x10000).stored();

    const Array errors =
        (steps.wide() * steps.wide() * total + squares_.wide() * other.all_steps_) / 12;
    const Array allowed = terms.wide() * total * (kTf32Variance * kMostTimesTf32 * kMostTimesTf32);
    const Array is_usual = peaks_.number(1 / kLargestPeak)
                               .with(Op::Le, peaks_)
                               .with(Op::And, peaks_.with(Op::Le, kLargestPeak));
    const Array is_spread = (shares * shares).over(1).with(Op::Le, 1 / kFewestTerms);
    return is_usual.with(Op::And, errors.with(Op::Le, allowed))
        .with(Op::And, is_spread)
        .with(Op::Or, peaks_.with(Op::Eq, 0))
        .apply(Op::Not);
  }

  Array words;
  Array steps, means, drifts;  // For each row. A drift is the sum of what rounding has taken off.

 private:
  Array first_, second_;
  Array squares_, peaks_, factors_;  // For each row.
  Array by_depth_;                   // The squares, summed over the rows, in F64.
  Array all_squares_, all_steps_;    // Of the rows' squares, and of the squares of their steps.
};

// Scales each step of the sum up in one operand and down in the other, until both have the same
// share of their squares there. An outlier channel then sets neither's steps.
std::pair<Rounded, Rounded> balanced(const Array& x, const Array& y) {
  // With this added to each share, no scale is beyond 2^10.
  constexpr double kLeastShare = 0x1p-40;
  const Array of_x = (x * x).over(0).wide();
  const Array of_y = (y * y).over(0).wide();
  const auto share = [&](const Array& squares) {
    return squares / squares.over(1).with(Op::Max, kLeastTotal) + kLeastShare;
  };
  const Array ratio = (share(of_y) / share(of_x)).apply(Op::Sqrt).stored();
  const Array scale = ratio.apply(Op::Sqrt).single().stored();
  return {{x * scale, of_x * ratio}, {y * (scale.number(1) / scale).stored(), of_y / ratio}};
}

Expr transposed(Expr e) {
  e.permute(Dims{1, 0});
  return e;
}

Array across(const Array& x) { return {x.b, transposed(x.e)}; }

}  // namespace

Expr multiply_loosely(Builder& b, Expr left, Expr right) {
  const int64_t depth = left.shape[1];
  if (!pays_to_round({1, left.shape[0], depth, right.shape[1]}, b.target) || b.depth > 0)
    return multiply(b, std::move(left), std::move(right), 0, 1);
  b.realize_whole(left);
  b.realize_whole(right);
  const Array rows{&b, left};
  const Array columns{&b, transposed(right)};
  const int64_t even = depth / 2 * 2;
  const int64_t chunk = round_up(ceil_div(even, ceil_div(even, kLongestChunk)), 16);
  std::optional<Array> total;
  if (even < depth) total = rows.part(even, 1) * across(columns.part(even, 1));
  for (int64_t start = 0; start < even; start += chunk) {
    const Array x = rows.part(start, std::min(chunk, even - start));
    const Array y = columns.part(start, x.e.shape[1]);
    std::pair<Rounded, Rounded> both = balanced(x, y);
    Rounded& a = both.first;
    Rounded& w = both.second;
    std::array parts{a.round_for(w).e, w.round_for(a).e};
    const Expr flags = concat(b, parts, 0, {left.shape[0] + right.shape[1], 1}, {0, 1});
    const auto add = [&](const Array& sums) { return (total ? sums + *total : sums).e; };
    const auto in_integers = [&] {
      const Array sums{&b, multiply(b, a.words.e, transposed(w.words.e), 0, 1, {.in_pairs = true})};
      // Against a mean, as after a ReLU, residues would not cancel.
      Expr result = add(sums.single() * a.steps * across(w.steps) + a.drifts * across(w.means) +
                        a.means * across(w.drifts));
      b.copy(result, Dims{0, 1});
      return result;
    };
    total = {&b, b.either(flags.accesses[0].variable, in_integers,
                          [&] { return add({&b, multiply(b, x.e, transposed(y.e), 0, 1)}); })};
  }
  return total->e;
}

}  // namespace lazuli::loops
