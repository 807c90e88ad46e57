#include "loops/winograd.h"

namespace lazuli::loops::winograd {
namespace {

// The points are 0, 1, -1, 2, -2 and infinity; for the smaller tile, 0, 1, -1 and infinity.
constexpr int kSmall = 2;

int combination(Nest& nest, DType dtype, const std::vector<double>& weights, DimsRef values) {
  const auto weight = [&](int i) {
    return nest.add(Instr{.kind = Instr::Constant,
                          .dtype = dtype,
                          .word = ir::convert(ir::to_word(weights[i]), DType::F64, dtype)});
  };
  // Starting from a term with weight 1 saves a multiplication.
  auto first = std::ranges::find(weights, 1.0);
  if (first == weights.end())
    first = std::ranges::find_if(weights, [](double w) { return w != 0; });
  const int start = static_cast<int>(first - weights.begin());
  int sum = static_cast<int>(values[start]);
  if (*first != 1) sum = nest.scalar(Op::Mul, dtype, sum, weight(start));
  for (int i = 0; i < length(weights); ++i) {
    if (i == start || weights[i] == 0) continue;
    const int value = static_cast<int>(values[i]);
    sum = std::abs(weights[i]) == 1
              ? nest.scalar(weights[i] > 0 ? Op::Add : Op::Sub, dtype, sum, value)
              : nest.scalar(Op::Fma, dtype, value, weight(i), sum);
  }
  return sum;
}

Access element(const Square& square, int i, int j) {
  Access access = square.first;
  access.offset += i * square.strides[0] + j * square.strides[1];
  return access;
}

}  // namespace

Matrix input_matrix(int tile) {
  if (tile == kSmall) return {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, 1, 0, -1}};
  return {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0}, {0, 4, -4, -1, 1, 0},
          {0, -2, -1, 2, 1, 0}, {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
}

Matrix filter_matrix(int tile) {
  if (tile == kSmall) return {{1, 0, 0}, {0.5, 0.5, 0.5}, {0.5, -0.5, 0.5}, {0, 0, 1}};
  return {{1. / 4, 0, 0},
          {-1. / 6, -1. / 6, -1. / 6},
          {-1. / 6, 1. / 6, -1. / 6},
          {1. / 24, 1. / 12, 1. / 6},
          {1. / 24, -1. / 12, 1. / 6},
          {0, 0, 1}};
}

Matrix output_matrix(int tile) {
  if (tile == kSmall) return {{1, 1, 1, 0}, {0, 1, -1, -1}};
  return {{1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
}

Matrix transposed(const Matrix& matrix) {
  Matrix result(matrix[0].size());
  for (const auto& row : matrix) {
    for (int j = 0; j < length(row); ++j) result[j].push_back(row[j]);
  }
  return result;
}

void transform(Nest& nest, const Matrix& matrix, const Square& from, const Square& to) {
  const DType dtype = to.first.dtype;
  const int outputs = length(matrix);
  const int inputs = length(matrix[0]);
  std::vector<Dims> half_done(outputs);
  for (int j = 0; j < inputs; ++j) {
    Dims column;
    for (int i = 0; i < inputs; ++i) column.push_back(nest.load(element(from, i, j)));
    for (int i = 0; i < outputs; ++i) {
      half_done[i].push_back(combination(nest, dtype, matrix[i], column));
    }
  }
  for (int i = 0; i < outputs; ++i) {
    for (int j = 0; j < outputs; ++j) {
      nest.store(element(to, i, j), combination(nest, dtype, matrix[j], half_done[i]));
    }
  }
}

}  // namespace lazuli::loops::winograd
