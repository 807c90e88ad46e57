#pragma once

#include <vector>

#include "loops/nest.h"

// Winograd's F(m x m, 3 x 3): a tile of m x m outputs costs (m + 2)^2 multiplications, not 9 m^2.
// With transforms B, G and A:  y = A' [(G g G') * (B' d B)] A  (Lavin and Gray, 2016).
namespace lazuli::loops::winograd {

using Matrix = std::vector<std::vector<double>>;

// `tile` is m: 2 or 4.
Matrix input_matrix(int tile);   // B'
Matrix filter_matrix(int tile);  // G
Matrix output_matrix(int tile);  // A'
Matrix transposed(const Matrix& matrix);

// One square of elements at each point of a nest: the first, and the strides to the others.
struct Square {
  Access first;
  std::array<int64_t, 2> strides;
};

// Adds the code for `to = matrix * from * matrix'`.
void transform(Nest& nest, const Matrix& matrix, const Square& from, const Square& to);

}  // namespace lazuli::loops::winograd
