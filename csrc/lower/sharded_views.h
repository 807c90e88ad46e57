// A sharding belongs to a storage. These carry one between that and its views.
#pragma once

#include "ir/sharding.h"
#include "trace/signature.h"

namespace lazuli::lower {

// The sharding of a storage of this size that splits it along the same dimensions as a view, whose
// elements have to divide that size.
const ir::Sharding* sharding_of_storage(const trace::Layout& view, const ir::Sharding& wanted,
                                        int64_t bytes);

// The reverse. Empty if no dimension of the view runs along one that is split.
std::optional<ir::Sharding> sharding_of_view(const trace::Layout& view,
                                             const ir::Sharding& of_storage);

// From the arguments of `lazuli::shard`: `axes` has those of each dimension, and a ';' after each.
ir::Sharding sharding_from(const trace::Layout& view, std::string_view mesh, std::string_view axes,
                           DimsRef parts);
std::string axes_text(const ir::Sharding& sharding);

}  // namespace lazuli::lower
