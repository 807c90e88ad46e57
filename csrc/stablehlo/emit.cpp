#include "stablehlo/emit.h"

#include <iomanip>
#include <unordered_map>

#include "base/error.h"
#include "ir/custom_call.h"
#include "ir/value.h"
#include "stablehlo/partitioning.h"

namespace lazuli::stablehlo {
namespace {

// The param that each start of a box adds, or -1.
Dims box_params(const ir::Node& node) { return ir::Box::of(node, node.shape).params; }

class Emitter {
 public:
  Emitter(const ir::Graph& graph, const Options& options, const ir::Sharding* on_a_mesh)
      : graph_(graph), options_(options), mesh_(b_, on_a_mesh) {}

  std::string run(const Function& function) {
    std::vector<std::string> arguments;
    b_.evenly = [this](const Tensor& x, DimsRef dims) { return mesh_.evenly(x, dims); };
    const auto declare = [&](DType dtype, const Dims& shape, const Function::Port& port) {
      Tensor argument{str("%arg", arguments.size()), dtype, shape};
      arguments.push_back(str(argument.name, ": ", type_of(dtype, shape), attributes_of(port)));
      return argument;
    };
    for (const Function::Port& port : function.arguments) {
      const ir::Node& node = graph_[port.value];
      const ir::Sharding* sharding = port.sharding;
      const Tensor argument =
          sharding != nullptr
              ? mesh_.unpadded(declare(sharding->dtype, sharding->padded_shape(), port), *sharding)
              : declare(port.dtype.value_or(node.dtype), port.shape, port);
      values_[port.value] = b_.bitcast(argument, node.dtype, node.shape);
    }
    if (function.num_params > 0)
      params_ = declare(DType::I64, {function.num_params}, {.shape = {function.num_params}});

    for (int origin = -1; const ir::Id id : function.body) {
      const ir::Node& node = graph_[id];
      if (node.origin > origin && node.origin < length(options_.notes)) {
        origin = node.origin;
        b_.comment(options_.notes[origin]);
      }
      if (options_.names_origins) b_.locate(str("op", node.origin));
      values_[id] = compute(node);
    }

    std::vector<std::string> names;
    std::vector<std::string> types, declared;
    for (const Function::Port& port : function.results) {
      if (options_.names_origins) b_.locate(str("op", graph_[port.value].origin));
      const Tensor& value = values_.at(port.value);
      const Tensor result = port.sharding != nullptr ? mesh_.padded(value, *port.sharding)
                                                     : b_.reshape(value, port.shape);
      names.push_back(result.name);
      types.push_back(type_of(result.dtype, result.shape));
      declared.push_back(types.back() + attributes_of(port));
    }
    return str("module @lazuli {\n", mesh_.declarations(), "  func.func public @main(",
               join(arguments, ", "), ") -> (", join(declared, ", "), ") {\n", b_.text(),
               "    return ", join(names, ", "), names.empty() ? "" : " : ", join(types, ", "),
               "\n  }\n}\n");
  }

 private:
  std::string attributes_of(const Function::Port& port) {
    std::vector<std::string> all;
    if (mesh_.has_mesh() && !port.is_open) {
      const ir::Sharding whole = ir::Sharding::whole(DType::Bool, port.shape);
      all.push_back("sdy.sharding = " +
                    mesh_.text_of(port.sharding != nullptr ? *port.sharding : whole));
    }
    if (port.becomes >= 0) all.push_back(str("tf.aliasing_output = ", port.becomes, " : i32"));
    return all.empty() ? "" : " {" + join(all, ", ") + "}";
  }

  Tensor param(int64_t index, DType dtype) {
    if (params_.name.empty()) return b_.constant(dtype, options_.params[index]);
    return b_.bitcast(b_.slice(params_, {index}, {1}, {1}), dtype, {});
  }

  Tensors offsets(const ir::Node& node) {
    Tensors result;
    for (const int64_t index : box_params(node)) {
      result.push_back(index < 0 ? Tensor() : param(index, DType::I64));
    }
    return result;
  }

  [[nodiscard]] bool is_positive_zero(ir::Id id) const {
    while (is_view(graph_[id].op)) id = graph_[id].operands[0];
    return graph_[id].op == Op::Constant && graph_[id].attrs[0] == 0;
  }

  Tensor custom_call(const std::string& target, const ir::Node& node, const Tensors& x) {
    return b_.op("custom_call", x, node.dtype, node.shape,
                 str("call_target_name = \"", target, "\", has_side_effect = true"));
  }

  // Its name is that of all its results.
  Tensor kernel_call(const ir::CustomCall& call, const Tensors& x) {
    const auto layout = [](Dims order) {
      std::ranges::reverse(order);
      return str("dense<", list_of(order), "> : tensor<", order.size(), "xindex>");
    };
    std::vector<std::string> names, from, to, operand_layouts, result_layouts;
    for (const Tensor& operand : x) {
      names.push_back(operand.name);
      from.push_back(type_of(operand.dtype, operand.shape));
      operand_layouts.push_back(layout(range(0, operand.rank())));
    }
    for (const auto& [dtype, shape, order] : call.results) {
      to.push_back(type_of(dtype, shape));
      result_layouts.push_back(layout(order));
    }
    return {b_.typed_op("custom_call", join(names, ", "), join(from, ", "), to,
                        str("call_target_name = \"", call.target, "\", api_version = 2 : i32, ",
                            "backend_config = ", std::quoted(call.descriptor),
                            ", operand_layouts = [", join(operand_layouts, ", "),
                            "], result_layouts = [", join(result_layouts, ", "), "]"))};
  }

  // The CPU client lacks some of the 16-bit products that the partitioner asks for.
  Tensors factors(const ir::Node& node, const Tensors& x) {
    if (!mesh_.has_mesh() || !options_.is_for_cpu) return x;
    return {b_.convert(x[0], node.dtype), b_.convert(x[1], node.dtype)};
  }

  Tensor compute(const ir::Node& node) {
    Tensors x;
    for (const ir::Id id : node.operands) x.push_back(values_.at(id));
    if (node.op == Op::Check) {
      b_.comment("the step raises if " + x[0].name + " is true");
      return {};
    }
    if (const auto* call = call_of<ir::CustomCall>(graph_, node)) return kernel_call(*call, x);
    if (const auto* call = call_of<ir::ShardingConstraint>(graph_, node))
      return mesh_.constrained(x[0], *call->sharding);
    if (const auto* call = call_of<ir::AllReduce>(graph_, node))
      return all_reduce(b_, x[0], call->combine);
    if (node.op == Op::Result && call_of<ir::XlaCall>(graph_, graph_[node.operands[0]]) != nullptr)
      return {str(x[0].name, "#", node.attrs[0]), node.dtype, node.shape};
    if (node.op == Op::Extern) return custom_call(graph_.externs[node.attrs[0]]->name(), node, x);
    if (node.numel() == 0) return b_.constant(node.dtype, 0, node.shape);
    switch (node.op) {
      case Op::Result: return custom_call(str("lazuli.result_", node.attrs[0]), node, x);
      case Op::Constant: return b_.constant(node.dtype, node.attrs[0]);
      case Op::Param: return param(node.attrs[0], node.dtype);
      case Op::Iota: return b_.iota(node.shape, 0);
      case Op::Reshape: return b_.reshape(x[0], node.shape);
      case Op::Permute: return b_.transpose(x[0], node.attrs);
      case Op::Broadcast: return b_.broadcast(x[0], node.shape);
      case Op::Bitcast: return b_.bitcast(x[0], node.dtype, node.shape);
      case Op::Concat: return b_.concat(x, node.attrs[0]);
      case Op::Slice: return slice(b_, node, x[0], offsets(node));
      case Op::Update: return update(b_, node, x, offsets(node));
      case Op::Pad: return pad(b_, node, x);
      case Op::Window: return window(b_, node, x[0]);
      case Op::Gather: return gather(b_, node, x);
      case Op::Scatter: return scatter(b_, node, x);
      case Op::Reduce: return reduce(b_, node, x[0]);
      case Op::Scan: return scan(b_, node, x[0]);
      case Op::Argsort: return argsort(b_, node, x[0]);
      case Op::Fft: return fft(b_, x[0]);
      case Op::Dot: return dot(b_, node, factors(node, x), options_.of_matmuls);
      case Op::Conv:
      case Op::ConvFilterGrad:
      case Op::ConvInputGrad:
        return mesh_.convolve(node, factors(node, x), options_.of_convolutions);
      default: break;
    }
    LAZULI_ASSERT(is_elementwise(node.op));
    for (Tensor& operand : x) operand = b_.broadcast(operand, node.shape);
    // XLA would drop the addition, which clears the sign of -0.
    for (int i = 0; node.op == Op::Add && is_float(node.dtype) && i < 2; ++i) {
      if (!is_positive_zero(node.operands[i])) continue;
      return b_.map("select", {b_.compare("EQ", x[0], x[1]), x[i], x[1 - i]});
    }
    return elementwise(b_, node.op, node.dtype, x);
  }

  const ir::Graph& graph_;
  const Options& options_;
  Builder b_;
  Partitioning mesh_;
  std::unordered_map<ir::Id, Tensor> values_;
  Tensor params_;
};

}  // namespace

std::string emit(const ir::Graph& graph, const Function& function, const Options& options) {
  return Emitter(graph, options, function.some_sharding).run(function);
}

Function whole(const ir::Graph& graph, const ir::Shardings& shardings) {
  Function function;
  for (ir::Id id = 0; id < graph.size(); ++id) {
    graph[id].op == Op::Input ? function.arguments.push_back({id, {graph[id].numel()}})
                              : function.body.push_back(id);
  }
  for (const ir::Output& output : graph.outputs) {
    function.results.push_back({output.value, {graph[output.value].numel()}});
  }
  function.num_params = params_used(graph, function.body);
  function.some_sharding = shardings.some_on_a_mesh(graph);
  if (!shardings.has_mesh) return function;
  for (Function::Port& port : function.arguments)
    port.sharding = shardings.inputs[graph[port.value].attrs[0]];
  for (int i = 0; i < length(function.results); ++i) {
    function.results[i].sharding = shardings.outputs[i];
    if (shardings.outputs[i] == nullptr && graph.outputs[i].replaces < 0)
      function.results[i].leave_open(graph);
  }
  return function;
}

int64_t params_used(const ir::Graph& graph, std::span<const ir::Id> nodes) {
  int64_t last = -1;
  for (const ir::Id id : nodes) {
    const ir::Node& node = graph[id];
    if (node.op == Op::Param) last = std::max(last, node.attrs[0]);
    if (node.op != Op::Slice && node.op != Op::Update) continue;
    for (const int64_t index : box_params(node)) last = std::max(last, index);
  }
  return last + 1;
}

}  // namespace lazuli::stablehlo
