// The gradient of x[i] is zeros with one row set. Summing n of those would touch n whole arrays.
#include "ir/arithmetic.h"
#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

using ir::Id;
using ir::Op;

// A larger one is better added by a kernel that other work can join.
constexpr int64_t kFewestPatchesInAnArray = 8;

Id without_reshapes(const ir::Graph& graph, Id id) {
  while (graph[id].op == Op::Reshape) id = graph[id].operands[0];
  return id;
}

// The update that `id` is a view of, if it sets a small, fixed box in zeros.
Id patch_of(const ir::Graph& graph, Id id) {
  id = without_reshapes(graph, id);
  const ir::Node& update = graph[id];
  if (update.op != Op::Update) return ir::kNone;
  Id base = update.operands[0];
  while (is_view(graph[base].op)) base = graph[base].operands[0];
  const ir::Node& value = graph[update.operands[1]];
  const bool fits = graph[base].op == Op::Constant && graph[base].attrs[0] == 0 &&
                    value.numel() > 0 &&
                    value.numel() * kFewestPatchesInAnArray <= update.numel() &&
                    ir::Box::of(update, value.shape).is_static();
  return fits ? id : ir::kNone;
}

ir::Box box_of(const ir::Graph& graph, Id patch) {
  return ir::Box::of(graph[patch], graph[graph[patch].operands[1]].shape);
}

bool are_apart(const ir::Graph& graph, Id first, Id second) {
  if (graph[first].shape != graph[second].shape) return false;
  const ir::Box a = box_of(graph, first);
  const ir::Box b = box_of(graph, second);
  const auto ends = [](const ir::Box& box, int dim) {
    return std::minmax({box.starts[dim], box.starts[dim] + (box.sizes[dim] - 1) * box.steps[dim]});
  };
  for (int dim = 0; dim < length(a.sizes); ++dim) {
    if (ends(a, dim).second < ends(b, dim).first || ends(b, dim).second < ends(a, dim).first)
      return true;
  }
  return false;
}

// What is known of a sum that has had a patch added.
struct Sum {
  Id patch = ir::kNone, other = ir::kNone;
  bool has_no_negative_zero = false;  // Adding zeros then changes none of its bits.
};

std::vector<Sum> find_sums(const ir::Graph& graph) {
  std::vector<Sum> sums;
  for (Id id = 0; id < graph.size(); ++id) {
    const ir::Node& node = graph[id];
    for (int side = 1; node.op == Op::Add && side >= 0; --side) {
      const Id patch = patch_of(graph, node.operands[side]);
      const Id other = node.operands[1 - side];
      if (patch == ir::kNone || graph[node.operands[side]].shape != graph[other].shape) continue;
      sums.resize(graph.size());
      const Sum& before = sums[without_reshapes(graph, other)];
      const Id earlier = before.patch != ir::kNone ? before.patch : patch_of(graph, other);
      sums[id] = {patch, other,
                  before.has_no_negative_zero ||
                      (earlier != ir::kNone && are_apart(graph, earlier, patch))};
      break;
    }
  }
  return sums;
}

}  // namespace

void add_patches_in_place(ir::Graph& graph) {
  const std::vector<Sum> sums = find_sums(graph);
  if (sums.empty()) return;
  Rebuilder moved(graph);
  moved.run([&](Id id) {
    const auto [patch, other, unused] = sums[id];
    if (patch == ir::kNone || !sums[without_reshapes(graph, other)].has_no_negative_zero)
      return ir::Value();
    const ir::Box box = box_of(graph, patch);
    const ir::Value whole = reshape(moved[other], graph[patch].shape);
    const ir::Value value = moved[graph[patch].operands[1]];
    return reshape(update(whole, slice(whole, box) + value, box), graph[id].shape);
  });
}

}  // namespace lazuli::passes
