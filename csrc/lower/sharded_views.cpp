#include "lower/sharded_views.h"

#include "base/error.h"
#include "lower/storage.h"

namespace lazuli::lower {

const ir::Sharding* sharding_of_storage(const trace::Layout& view, const ir::Sharding& wanted,
                                        int64_t bytes) {
  ir::Sharding found{wanted.mesh, wanted.dtype};
  int64_t outer = bytes / view.item_bytes();
  for (const int64_t dim : memory_order(view)) {
    if (view.sizes[dim] > 1 && view.strides[dim] == 0) continue;
    const int64_t pitch = view.sizes[dim] == 1 ? outer : std::gcd(view.strides[dim], outer);
    found.dims.emplace_back(wanted.dims[dim]).size = outer / pitch;
    outer = pitch;
  }
  if (outer > 1) found.dims.push_back({outer});
  return found.interned();
}

std::optional<ir::Sharding> sharding_of_view(const trace::Layout& view,
                                             const ir::Sharding& of_storage) {
  if (view.item_bytes() != size_of(of_storage.dtype)) return std::nullopt;
  ir::Sharding found = ir::Sharding::whole(*trace::ir_type(view.dtype), view.sizes);
  found.mesh = of_storage.mesh;
  const Dims order = memory_order(view), shape = of_storage.shape();
  const Dims strides = row_major_strides(shape);
  // Strides cannot tell where a dimension of size 1 is.
  const bool is_all_of_it =
      pick(view.sizes, order) == shape && span_of(view.sizes, view.strides) == product(shape);
  for (int k = 0; k < length(shape); ++k) {
    const ir::Sharding::Dim& split = of_storage.dims[k];
    if (split.axes.empty()) continue;
    // As a slice of it, or as the outermost part of a reshape whose shards are the same.
    const auto runs_along = [&](int64_t dim) {
      const int64_t size = view.sizes[dim], stride = view.strides[dim];
      const bool is_even = shape[k] % split.parts == 0 && size % split.parts == 0;
      return size > 1 && shape[k] > 1 && found.dims[dim].axes.empty() &&
             (stride == strides[k] ? size <= shape[k]
                                   : is_even && size * stride == shape[k] * strides[k]);
    };
    const auto* dim = is_all_of_it ? &order[k] : std::ranges::find_if(order, runs_along);
    if (dim == order.end()) {
      if (split.parts == 1) continue;
      return std::nullopt;
    }
    found.dims[*dim] = {view.sizes[*dim], split.parts, split.axes};
  }
  return found;
}

ir::Sharding sharding_from(const trace::Layout& view, std::string_view mesh, std::string_view axes,
                           DimsRef parts) {
  LAZULI_ASSERT(length(parts) == view.rank());
  ir::Sharding sharding{std::string(mesh), *trace::ir_type(view.dtype)};
  for (int dim = 0; dim < view.rank(); ++dim) {
    const size_t end = axes.find(';');
    sharding.dims.push_back({view.sizes[dim], parts[dim], std::string(axes.substr(0, end))});
    axes.remove_prefix(end + 1);
  }
  return sharding;
}

std::string axes_text(const ir::Sharding& sharding) {
  std::string text;
  for (const ir::Sharding::Dim& dim : sharding.dims) text += dim.axes + ";";
  return text;
}

}  // namespace lazuli::lower
