// Sampling an image at given coordinates.
#include "lower/helpers.h"
#include "lower/interpolation.h"

namespace lazuli::lower {
namespace {

enum Interpolation : uint8_t { kLinear, kNearest, kCubic };
enum Padding : uint8_t { kZeros, kBorder, kReflection };

struct Neighbour {
  Value position, weight;
};

Value into_bounds(Call& c, Value position, int64_t size) {
  if (c.integer("padding_mode") == kZeros) return position;
  if (c.integer("padding_mode") == kReflection) {
    const double low = c.flag("align_corners") ? 0 : -0.5;
    const double span = static_cast<double>(size) - (c.flag("align_corners") ? 1 : 0);
    if (span == 0) return like(position, 0);
    const Value distance = abs(position - low);
    const Value rest = distance - trunc(distance / (2 * span)) * (2 * span);
    position = minimum(rest, 2 * span - rest) + low;
  }
  return clamp(where(isnan(position), 0, position), 0, size - 1);
}

// The pixels along one dimension that a coordinate in [-1, 1] draws on.
Small<Neighbour> neighbours(Call& c, Value coordinate, int64_t size) {
  const auto extent = static_cast<double>(size);
  Value position = c.flag("align_corners") ? (coordinate + 1) * ((extent - 1) / 2)
                                           : (coordinate + 1) * (extent / 2) - 0.5;
  if (c.integer("interpolation_mode") == kCubic) {
    const Value left = floor(position);
    Small<Neighbour> four;
    for (const Value weight : cubic_weights(position - left)) {
      four.push_back({into_bounds(c, left + (length(four) - 1), size), weight});
    }
    return four;
  }
  position = into_bounds(c, position, size);
  if (c.integer("interpolation_mode") == kNearest) return {{round(position), like(position, 1)}};
  const Value left = floor(position);
  return {{left, 1 - (position - left)}, {left + 1, position - left}};
}

Value grid_sample(Call& c) {
  const Value image = c["input"];
  const Value grid = c["grid"];
  const int dims = image.rank() - 2;
  const Dims& shape = c.result().sizes;
  Small<Small<Neighbour>> by_dim;
  for (int i = 0; i < dims; ++i) {
    const Value coordinate =
        reshape(narrow(grid, dims + 1, dims - 1 - i, 1), with_size(shape, 1, 1));
    by_dim.push_back(neighbours(c, coordinate, image.size(2 + i)));
  }
  const auto blend = [&](const auto& self, const Values& indices, Value inside) -> Value {
    const int dim = length(indices);
    if (dim == dims)
      return where(inside, gather(image, indices, joined({0, 1}, Dims(dims, -1)), shape), 0);
    Value total;
    for (const auto& [position, weight] : by_dim[dim]) {
      Values more = indices;
      more.push_back(position.to(DType::I64));
      const Value term =
          weight * self(self, more, inside & (position >= 0) & (position < image.size(2 + dim)));
      total = total ? total + term : term;
    }
    return total;
  };
  return blend(blend, {}, constant(c.graph, DType::Bool, 1));
}

}  // namespace

void add_sampling(Registry& r) { r.add({"grid_sampler_2d", "grid_sampler_3d"}, grid_sample); }

}  // namespace lazuli::lower
