#include "ir/sharding.h"

#include <set>

#include "base/fork.h"

namespace lazuli::ir {
namespace {

ForkSafeMutex shardings_mutex;

}  // namespace

Sharding Sharding::whole(DType dtype, DimsRef shape) {
  Sharding sharding{.dtype = dtype};
  for (const int64_t size : shape) sharding.dims.push_back({size});
  return sharding;
}

Dims Sharding::shape() const {
  Dims sizes;
  for (const Dim& dim : dims) sizes.push_back(dim.size);
  return sizes;
}

Dims Sharding::padded_shape() const {
  Dims sizes;
  for (const Dim& dim : dims) sizes.push_back(round_up(dim.size, dim.parts));
  return sizes;
}

const Sharding* Sharding::interned() const {
  static auto* const all = new std::set<Sharding>;
  const std::scoped_lock lock(shardings_mutex);
  return &*all->insert(*this).first;
}

}  // namespace lazuli::ir
