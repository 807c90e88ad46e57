#include "ir/sharding.h"

#include <set>

#include "base/fork.h"
#include "ir/custom_call.h"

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

int64_t Sharding::devices() const {
  int64_t count = 1;
  for (size_t at = mesh.find('='); at < mesh.find(']'); at = mesh.find('=', at + 1))
    count *= std::stoll(mesh.substr(at + 1));
  return count;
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

std::vector<const Sharding*> Shardings::on_meshes(const Graph& graph) const {
  std::vector<const Sharding*> all = inputs;
  all.insert(all.end(), outputs.begin(), outputs.end());
  for (const Node& node : graph.nodes) {
    if (const auto* call = call_of<ShardingConstraint>(graph, node)) all.push_back(call->sharding);
  }
  std::erase_if(all, [](const Sharding* sharding) { return !is_on_a_mesh(sharding); });
  return all;
}

}  // namespace lazuli::ir
