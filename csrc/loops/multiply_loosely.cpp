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
// Between this and its reciprocal, no square of a row's largest element, nor of its step, is lost.
constexpr double kLargestPeak = 0x1p45;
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
  explicit Rounded(const Array& x)
      : first_(x.part(0, x.e.shape[1] / 2)), second_(x.part(x.e.shape[1] / 2, x.e.shape[1] / 2)) {
    squares_ = (first_ * first_ + second_ * second_).over(1);
    peaks_ = first_.apply(Op::Abs).with(Op::Max, second_.apply(Op::Abs)).over(1, Op::Max);
    sums_ = (first_ + second_).over(1);
    steps = (squares_.apply(Op::Sqrt) / kLargestNorm).with(Op::Max, peaks_ / kLargestCode).stored();
    factors_ = (steps.number(1) / steps.with(Op::Max, 1 / (kLargestPeak * kLargestNorm))).stored();
    by_depth_ = (x * x).over(0);
    all_squares_ = squares_.wide().over(0);
    all_steps_ = (steps.wide() * steps.wide()).over(0);
    const Array means = sums_.wide() / static_cast<double>(x.e.shape[1]);
    all_means_ = (means * means).over(0);
  }

  // Makes the words, each of an element from either half of the depth. Returns for each row whether
  // its errors against `other` would be too large.
  Array round_for(const Rounded& other) {
    const int64_t half = first_.e.shape[1];
    const Array total = other.all_squares_.with(Op::Max, 0x1p-200);
    const Array shares = (other.by_depth_.wide() / total).single().stored();
    const Array terms =
        (first_ * first_ * shares.part(0, half) + second_ * second_ * shares.part(half, half))
            .over(1);
    const Array low = first_ * factors_;
    const Array high = second_ * factors_;
    const auto residue = [](const Array& x) { return x - (x + kRounder - kRounder); };
    const Array drift = (residue(low) + residue(high)).over(1).wide();
    const auto bits = [](const Array& x) { return (x + kRounder).as(Op::Reinterpret, DType::I32); };
    words = bits(low).with(Op::And, 0xFFFF).with(Op::Or, bits(high) * 0x10000).stored();

    // Residues that lean one way add up against the other's means, and do not cancel.
    const Array step = steps.wide();
    const Array errors = step * step * (total / 12 + drift * drift * other.all_means_) +
                         squares_.wide() * other.all_steps_ / 12;
    const Array allowed = terms.wide() * total * (kTf32Variance * kMostTimesTf32 * kMostTimesTf32);
    const Array is_usual = peaks_.number(1 / kLargestPeak)
                               .with(Op::Le, peaks_)
                               .with(Op::And, peaks_.with(Op::Le, kLargestPeak));
    return is_usual.with(Op::And, errors.with(Op::Le, allowed))
        .with(Op::Or, peaks_.with(Op::Eq, 0))
        .apply(Op::Not);
  }

  Array steps, words;

 private:
  Array first_, second_;
  Array squares_, peaks_, sums_, factors_;     // For each row.
  Array by_depth_;                             // The squares, summed over the rows.
  Array all_squares_, all_steps_, all_means_;  // Over the rows; the last two of their squares.
};

Expr transposed(Expr e) {
  e.permute(Dims{1, 0});
  return e;
}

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
  if (even < depth) total = rows.part(even, 1) * Array{&b, transposed(columns.part(even, 1).e)};
  for (int64_t start = 0; start < even; start += chunk) {
    const Array x = rows.part(start, std::min(chunk, even - start));
    const Array y = columns.part(start, x.e.shape[1]);
    Rounded a(x);
    Rounded w(y);
    std::array parts{a.round_for(w).e, w.round_for(a).e};
    const Expr flags = concat(b, parts, 0, {left.shape[0] + right.shape[1], 1}, {0, 1});
    const auto add = [&](const Array& sums) { return (total ? sums + *total : sums).e; };
    const auto in_integers = [&] {
      const Array sums{&b, multiply(b, a.words.e, transposed(w.words.e), 0, 1, {.in_pairs = true})};
      Expr result = add(sums.single() * a.steps * Array{&b, transposed(w.steps.e)});
      b.copy(result, Dims{0, 1});
      return result;
    };
    total = {&b, b.either(flags.accesses[0].variable, in_integers,
                          [&] { return add({&b, multiply(b, x.e, transposed(y.e), 0, 1)}); })};
  }
  return total->e;
}

}  // namespace lazuli::loops
