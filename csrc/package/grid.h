// The shapes of a signature that takes ranges of them, each of which is a row of its tables.
#pragma once

#include <lazuli.h>

#include "package/format.h"

namespace lazuli::package {

[[nodiscard]] int64_t rows_of(const Grid& grid);

// What one dimension of an input may be. The name points into the grid.
[[nodiscard]] lazuli_range range_of(const Grid& grid, const Grid::Axis& axis);

// None unless the tensors have the ports' types, and shapes that the grid holds.
[[nodiscard]] std::optional<int64_t> row_for(const Grid& grid, std::span<const Port> ports,
                                             std::span<const DLTensor> tensors);

// "(x: float32[batch, 3]) with batch from 1 to 8"
[[nodiscard]] std::string text_of(const Grid& grid, std::span<const Port> ports);

}  // namespace lazuli::package
