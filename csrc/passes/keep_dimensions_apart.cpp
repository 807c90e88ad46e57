#include "passes/keep_dimensions_apart.h"

#include "passes/passes.h"
#include "passes/replace.h"

namespace lazuli::passes {
namespace {

using ir::Id;
using ir::Op;

// Of each dimension of a value, outermost first.
using Factors = std::vector<Dims>;

Dims flattened(const Factors& factors) {
  Dims shape;
  for (const Dims& of_dim : factors) shape.append(of_dim);
  return shape;
}

// Cuts each dimension of `shape` wherever one of `other`, of as many elements, ends inside it.
Factors factors_within(DimsRef shape, DimsRef other) {
  const Dims cuts = row_major_strides(other), strides = row_major_strides(shape);
  Factors factors(shape.size());
  for (int dim = 0; dim < length(shape); ++dim) {
    int64_t outer = shape[dim] * strides[dim];
    for (const int64_t cut : cuts) {
      if (cut >= outer || cut <= strides[dim] || outer % cut != 0 || cut % strides[dim] != 0)
        continue;
      factors[dim].push_back(std::exchange(outer, cut) / cut);
    }
    factors[dim].push_back(outer / strides[dim]);
  }
  return factors;
}

Dims refined(const Dims& factors, const Dims& other) {
  return flattened(factors_within(factors, other));
}

class Splitter {
 public:
  Splitter(ir::Graph& graph, const ir::Shardings& shardings)
      : graph_(graph), shardings_(shardings), moved_(graph), factors_(graph.size()) {}

  void run() {
    std::vector<Id> outputs;
    outputs.reserve(graph_.outputs.size());
    for (const ir::Output& output : graph_.outputs) outputs.push_back(output.value);
    moved_.run([&](Id id) { return split(id); });
    for (int i = 0; i < length(outputs); ++i) {
      Id& value = graph_.outputs[i].value;
      value = ir::reshape({graph_, value}, flattened(factors_[outputs[i]])).id();
    }
  }

 private:
  ir::Value split(Id id) {
    const ir::Node& node = graph_[id];
    Factors& own = factors_[id];
    for (const int64_t size : node.shape) own.push_back({size});
    const auto is_empty = [&](Id operand) { return graph_[operand].numel() == 0; };
    if (node.numel() == 0 || std::ranges::any_of(node.operands, is_empty)) return {};
    if (node.op == Op::Input && shardings_.inputs[node.attrs[0]] != nullptr) {
      const ir::Sharding& sharding = *shardings_.inputs[node.attrs[0]];
      if (sharding.dtype == node.dtype) own = factors_within(node.shape, sharding.shape());
    }
    if (node.op == Op::Reshape) {
      own = factors_within(node.shape, flattened(factors_[node.operands[0]]));
      return reshape(moved_[node.operands[0]], node.shape);
    }
    const auto is_merged = [&](Id operand) {
      return std::ranges::any_of(factors_[operand], [](const Dims& f) { return f.size() > 1; });
    };
    if (std::ranges::none_of(node.operands, is_merged)) return {};
    if (node.op == Op::Permute) return split_permute(node, own);
    if (node.op == Op::Dot) return split_dot(node, own);
    const bool lines_up = is_elementwise(node.op) || node.op == Op::Broadcast ||
                          (node.op == Op::Reduce && graph_[node.operands[0]].rank() == node.rank());
    return lines_up ? split_aligned(node, own) : ir::Value();
  }

  // The operands' dimensions line up with the result's from the right, or have a size of 1.
  ir::Value split_aligned(const ir::Node& node, Factors& own) {
    Factors space = node.op == Op::Reduce ? factors_[node.operands[0]] : own;
    for (const Id operand : node.operands) {
      const Factors& its = factors_[operand];
      for (int dim = 0, at = node.rank() - length(its); at < node.rank(); ++dim, ++at) {
        if (product(its[dim]) > 1) space[at] = refined(space[at], its[dim]);
      }
    }
    const auto fitted = [&](const Dims& shape) {
      Factors factors(space.end() - length(shape), space.end());
      for (int dim = 0; dim < length(shape); ++dim) {
        if (shape[dim] == 1) factors[dim].assign(factors[dim].size(), 1);
      }
      return flattened(factors);
    };
    ir::Node made = node;
    for (Id& operand : made.operands)
      operand = reshape(moved_[operand], fitted(graph_[operand].shape)).id();
    made.shape = fitted(node.shape);
    for (int dim = 0; dim < node.rank(); ++dim) {
      if (node.shape[dim] > 1) own[dim] = space[dim];
    }
    ir::Graph& graph = moved_.graph();
    graph.nodes.push_back(std::move(made));
    return ir::reshape({graph, graph.size() - 1}, node.shape);
  }

  ir::Value split_permute(const ir::Node& node, Factors& own) {
    const Factors& from = factors_[node.operands[0]];
    Dims firsts{0}, order;
    for (const Dims& of_dim : from) firsts.push_back(firsts.back() + length(of_dim));
    for (int dim = 0; dim < node.rank(); ++dim) {
      own[dim] = from[node.attrs[dim]];
      order.append(range(firsts[node.attrs[dim]], firsts[node.attrs[dim] + 1]));
    }
    return reshape(permute(reshape(moved_[node.operands[0]], flattened(from)), order), node.shape);
  }

  ir::Value split_dot(const ir::Node& node, Factors& own) {
    Factors a = factors_[node.operands[0]], b = factors_[node.operands[1]];
    const int64_t batch = node.attrs[0], shared = batch + node.attrs[1];
    const auto is_a_weight = [&](Id id) {
      const bool is_a_matrix = flattened(factors_[id]).size() == 2;
      while (is_view(graph_[id].op) || graph_[id].op == Op::Convert) id = graph_[id].operands[0];
      return is_a_matrix && graph_[id].op == Op::Input;
    };
    int batch_dims = 0, summed_dims = 0;
    for (int64_t dim = 0; dim < shared; ++dim) {
      Dims& in_a = a[dim < batch ? dim : length(a) - shared + dim];
      in_a = refined(in_a, b[dim]);
      // A weight that the passes read in two shapes would be gathered twice.
      if (dim >= batch && std::ranges::any_of(node.operands, is_a_weight)) in_a = {product(in_a)};
      b[dim] = in_a;
      (dim < batch ? batch_dims : summed_dims) += length(in_a);
    }
    own.assign(a.begin(), a.end() - node.attrs[1]);
    own.insert(own.end(), b.begin() + shared, b.end());
    return reshape(dot(reshape(moved_[node.operands[0]], flattened(a)),
                       reshape(moved_[node.operands[1]], flattened(b)), batch_dims, summed_dims),
                   node.shape);
  }

  ir::Graph& graph_;
  const ir::Shardings& shardings_;
  Rebuilder moved_;
  std::vector<Factors> factors_;  // By the old graph's nodes.
};

}  // namespace

void keep_dimensions_apart(ir::Graph& graph, const ir::Shardings& shardings) {
  Splitter(graph, shardings).run();
  remove_dead_code(graph);
  ir::verify(graph);
}

}  // namespace lazuli::passes
