#include "package/grid.h"

#include "base/text.h"
#include "package/tensors.h"

namespace lazuli::package {
namespace {

std::string text_of(const Grid& grid, const Grid::Axis& axis) {
  if (axis.size < 0) return str(axis.offset);
  return str(axis.factor == 1 ? "" : str(axis.factor, "*"), grid.sizes[axis.size].name,
             axis.offset > 0 ? "+" : "", axis.offset == 0 ? "" : str(axis.offset));
}

}  // namespace

int64_t rows_of(const Grid& grid) {
  int64_t rows = 1;
  for (const Grid::Size& size : grid.sizes) rows *= size.max - size.min + 1;
  return rows;
}

lazuli_range range_of(const Grid& grid, const Grid::Axis& axis) {
  if (axis.size < 0) return {axis.offset, axis.offset, 1, nullptr};
  const auto& [name, min, max] = grid.sizes[axis.size];
  return {min * axis.factor + axis.offset, max * axis.factor + axis.offset, axis.factor,
          name.c_str()};
}

std::optional<int64_t> row_for(const Grid& grid, std::span<const Port> ports,
                               std::span<const DLTensor> tensors) {
  if (!std::ranges::equal(tensors, ports, has_type_and_rank)) return std::nullopt;
  Words steps(grid.sizes.size(), -1);  // From each size's least.
  for (int i = 0; i < length(tensors); ++i) {
    for (int dim = 0; dim < tensors[i].ndim; ++dim) {
      const Grid::Axis& axis = grid.inputs[i][dim];
      const lazuli_range range = range_of(grid, axis);
      const int64_t extent = tensors[i].shape[dim];
      if (extent < range.min || extent > range.max || (extent - range.min) % range.step != 0)
        return std::nullopt;
      if (axis.size < 0) continue;
      const int64_t step = (extent - range.min) / range.step;
      if (steps[axis.size] >= 0 && steps[axis.size] != step) return std::nullopt;
      steps[axis.size] = step;
    }
  }
  int64_t row = 0;
  for (int i = 0; i < length(steps); ++i)
    row = row * (grid.sizes[i].max - grid.sizes[i].min + 1) + std::max<int64_t>(steps[i], 0);
  if (std::ranges::binary_search(grid.holes, row)) return std::nullopt;
  return row;
}

std::string text_of(const Grid& grid, std::span<const Port> ports) {
  std::vector<std::string> tensors;
  for (int i = 0; i < length(ports); ++i) {
    std::vector<std::string> axes;
    for (const Grid::Axis& axis : grid.inputs[i]) axes.push_back(text_of(grid, axis));
    tensors.push_back(str(ports[i].name, ": ", type_name(ports[i]), "[", join(axes, ", "), "]"));
  }
  std::vector<std::string> sizes;
  sizes.reserve(grid.sizes.size());
  for (const auto& [name, min, max] : grid.sizes)
    sizes.push_back(str(name, " from ", min, " to ", max));
  return on_one_line(str("(", join(tensors, ", "), ") with ", join(sizes, ", "),
                         grid.holes.empty()
                             ? ""
                             : str(", except ", grid.holes.size(), " for which the model raises")));
}

}  // namespace lazuli::package
