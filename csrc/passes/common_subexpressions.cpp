#include <bit>

#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

using ir::Id;

// Keeping a value this small costs nothing that a user would notice.
constexpr int64_t kSmallBytes = 64 << 10;
// A larger one is kept for its twin while the graph makes this many times its bytes: a few
// operators of its own size, but not a layer.
constexpr int64_t kBytesWaited = 8;

uint64_t hash(const ir::Node& node) {
  uint64_t result = hash_mix(HashWords()(node.shape), HashWords()(node.attrs) << 1);
  result = hash_mix(result, static_cast<int>(node.op) << 8 | static_cast<int>(node.dtype));
  return std::accumulate(node.operands.begin(), node.operands.end(), result, hash_mix);
}

bool equal(const ir::Node& a, const ir::Node& b) {
  return a.op == b.op && a.dtype == b.dtype && a.operands == b.operands && a.shape == b.shape &&
         a.attrs == b.attrs;
}

int64_t own_bytes(const ir::Node& node) {
  return is_view(node.op) || node.operands.empty() ? 0 : node.bytes();
}

// Time is counted in the bytes that the graph has made.
class Lives {
 public:
  explicit Lives(const ir::Graph& graph) : graph_(graph), born_(graph.size()), ends_(graph.size()) {
    double now = 0;
    for (Id id = 0; id < graph.size(); ++id) {
      ends_[id] = born_[id] = now;
      now += static_cast<double>(own_bytes(graph[id]));
    }
    for (const ir::Output& output : graph.outputs) ends_[output.value] = now;
    for (Id id = graph.size() - 1; id >= 0; --id) {
      const double read = is_view(graph[id].op) ? ends_[id] : born_[id];
      for (const Id operand : graph[id].operands) ends_[operand] = std::max(ends_[operand], read);
    }
  }

  // Lets `earlier` live on for the users of its twin, unless it would have been long dead.
  bool extend(Id earlier, Id twin) {
    const int64_t bytes = own_bytes(graph_[twin]);
    const double waited = born_[twin] - ends_[earlier];
    if (bytes > kSmallBytes && waited > kBytesWaited * static_cast<double>(bytes)) return false;
    ends_[earlier] = std::max(ends_[earlier], ends_[twin]);
    return true;
  }

 private:
  const ir::Graph& graph_;
  std::vector<double> born_, ends_;
};

}  // namespace

void merge_common_subexpressions(ir::Graph& graph) {
  Lives lives(graph);
  std::vector<Id> table(std::bit_ceil(2 * graph.nodes.size() + 1), ir::kNone);
  replace_nodes(graph, [&](Id id) {
    for (uint64_t at = hash(graph[id]);; ++at) {
      Id& seen = table[at & (table.size() - 1)];
      if (seen != ir::kNone && !equal(graph[seen], graph[id])) continue;
      if (seen == ir::kNone || !lives.extend(seen, id)) seen = id;
      return seen;
    }
  });
}

}  // namespace lazuli::passes
