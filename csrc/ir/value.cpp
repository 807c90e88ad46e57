// Adds nodes to a graph, and infers their types.
#include "ir/value.h"

#include "base/error.h"
#include "ir/attention.h"

namespace lazuli::ir {
namespace {

Value add(Graph& graph, Op op, DType dtype, Dims shape, const Values& operands, Dims attrs = {}) {
  Node node{op, dtype, -1, {}, std::move(shape), std::move(attrs)};
  for (const Value& operand : operands) node.operands.push_back(operand.id());
  graph.nodes.push_back(std::move(node));
  return {graph, graph.size() - 1};
}

Value derive(Op op, Dims shape, const Values& operands, Dims attrs = {}) {
  return add(operands[0].graph(), op, operands[0].dtype(), std::move(shape), operands,
             std::move(attrs));
}

Value filled(Value like, DType dtype, Word word, const Dims& shape) {
  return broadcast(constant_word(like.graph(), dtype, word), shape);
}

// A product over no terms is all zeros, so back ends never see an empty operand.
Value product_of(Op op, Value a, Value b, const Dims& shape, Dims attrs) {
  const DType dtype = widened(a.dtype());
  if (a.numel() == 0 || b.numel() == 0) return filled(a, dtype, 0, shape);
  return add(a.graph(), op, dtype, shape, {a, b}, std::move(attrs));
}

}  // namespace

Value Value::to(DType dtype) const {
  return dtype == this->dtype() ? *this : add(graph(), Op::Convert, dtype, shape(), {*this});
}

Value input(Graph& graph, int index, DType dtype, int64_t numel, bool changing) {
  graph.num_inputs = std::max(graph.num_inputs, index + 1);
  return add(graph, Op::Input, dtype, {numel}, {}, {index, changing ? 1 : 0});
}

Value param(Graph& graph, int index, DType dtype) {
  return add(graph, Op::Param, dtype, {}, {}, {index});
}

Value constant_word(Graph& graph, DType dtype, Word word) {
  return add(graph, Op::Constant, dtype, {}, {}, {word});
}

Value iota(Graph& graph, int64_t count) { return add(graph, Op::Iota, DType::I64, {count}, {}); }

Dims broadcast_shapes(DimsRef a, DimsRef b) {
  if (a.size() < b.size()) std::swap(a, b);
  Dims shape = to_dims(a);
  for (int i = 0, at = length(a) - length(b); i < length(b); ++i, ++at) {
    LAZULI_ASSERT(shape[at] == b[i] || shape[at] == 1 || b[i] == 1);
    if (b[i] != 1) shape[at] = b[i];
  }
  return shape;
}

Value apply(Op op, const Values& operands) {
  Dims shape;
  for (const Value& operand : operands) shape = broadcast_shapes(shape, operand.node().shape);
  const DType dtype = is_comparison(op) ? DType::Bool : operands.back().dtype();
  return add(operands[0].graph(), op, dtype, std::move(shape), operands);
}

Value reinterpret(Value x, DType dtype) {
  return dtype == x.dtype() ? x : add(x.graph(), Op::Reinterpret, dtype, x.shape(), {x});
}

Value reshape(Value x, const Dims& shape) {
  if (x.node().shape == shape) return x;
  if (x.node().op == Op::Reshape) return reshape({x.graph(), x.node().operands[0]}, shape);
  return derive(Op::Reshape, shape, {x});
}

Value permute(Value x, const Dims& order) {
  if (std::ranges::is_sorted(order)) return x;
  if (x.node().op == Op::Permute) {
    return permute({x.graph(), x.node().operands[0]}, pick(x.node().attrs, order));
  }
  return derive(Op::Permute, pick(x.node().shape, order), {x}, order);
}

Value broadcast(Value x, const Dims& shape) {
  return x.node().shape == shape ? x : derive(Op::Broadcast, shape, {x});
}

Value bitcast(Value x, DType dtype) {
  if (dtype == x.dtype()) return x;
  Dims shape = x.shape();
  shape.back() = shape.back() * size_of(x.dtype()) / size_of(dtype);
  return add(x.graph(), Op::Bitcast, dtype, shape, {x});
}

Box Box::whole(const Dims& shape) {
  return {Dims(shape.size(), 0), shape, Dims(shape.size(), 1), Dims(shape.size(), -1)};
}

Box Box::of(const Node& node, const Dims& sizes) {
  const auto part = [&](int i) { return to_dims(Graph::part(node, i, node.rank())); };
  return {part(0), sizes, part(1), part(2)};
}

bool Box::is_static() const {
  return std::ranges::all_of(params, [](int64_t param) { return param < 0; });
}

Value slice(Value x, const Box& box) {
  const bool forward = std::ranges::all_of(box.steps, [](int64_t step) { return step > 0; });
  if (forward && box.sizes == x.node().shape) return x;
  return derive(Op::Slice, box.sizes, {x}, joined(box.starts, box.steps, box.params));
}

Value update(Value base, Value value, const Box& box) {
  if (product(box.sizes) == 0) return base;
  value = broadcast(value, box.sizes);
  if (box.sizes == base.node().shape) return slice(value, box);
  return derive(Op::Update, base.shape(), {base, value}, joined(box.starts, box.steps, box.params));
}

Value window(Value x, int64_t dim, int64_t size, int64_t step, int64_t dilation) {
  Dims shape = x.shape();
  shape[dim] = (shape[dim] - (size - 1) * dilation - 1) / step + 1;
  shape.push_back(size);
  return derive(Op::Window, shape, {x}, {dim, step, dilation});
}

Value pad(Value x, Value fill, const Dims& before, const Dims& after) {
  Dims shape = x.shape();
  for (int i = 0; i < length(shape); ++i) shape[i] += before[i] + after[i];
  if (shape == x.node().shape) return x;
  return x.numel() == 0 ? broadcast(fill, shape) : derive(Op::Pad, shape, {x, fill}, before);
}

Value concat(const Values& parts, int64_t dim) {
  Values present;
  Dims shape = parts[0].shape();
  shape[dim] = 0;
  for (const Value& part : parts) {
    shape[dim] += part.size(dim);
    if (part.size(dim) > 0) present.push_back(part);
  }
  if (present.size() <= 1) return present.empty() ? parts[0] : present[0];
  return derive(Op::Concat, shape, present, {dim});
}

Value gather(Value x, const Values& indices, const Dims& follows, const Dims& shape) {
  if (x.numel() == 0) return filled(x, x.dtype(), 0, shape);
  Values operands{x};
  operands.append(indices);
  return derive(Op::Gather, shape, operands, follows);
}

Value scatter(Value base, Value updates, const Values& indices, const Dims& follows, Op combine) {
  if (base.numel() == 0 || updates.numel() == 0) return base;
  Values operands{base, updates};
  operands.append(indices);
  return derive(Op::Scatter, base.shape(), operands,
                joined(follows, Dims{static_cast<int64_t>(combine)}));
}

Value reduce(Value x, Op combine, const Dims& dims) {
  Dims shape = x.shape();
  for (const int64_t dim : dims) shape[dim] = 1;
  if (shape == x.node().shape) return x;
  if (x.numel() == 0) return filled(x, x.dtype(), identity(combine, x.dtype()), shape);
  return derive(Op::Reduce, shape, {x}, {static_cast<int64_t>(combine)});
}

Value scan(Value x, Op combine, int64_t dim) {
  if (x.size(dim) <= 1) return x;
  return derive(Op::Scan, x.shape(), {x}, {static_cast<int64_t>(combine), dim});
}

Value argsort(Value keys, int64_t count) {
  Dims shape = keys.shape();
  shape.back() = count;
  return add(keys.graph(), Op::Argsort, DType::I64, std::move(shape), {keys}, {});
}

Value fft(Value pairs) { return derive(Op::Fft, pairs.shape(), {pairs}); }

Value dot(Value a, Value b, int batch_dims, int summed_dims) {
  Dims shape = a.shape();
  shape.pop_back_n(summed_dims);
  shape.append(b.node().shape.begin() + batch_dims + summed_dims, b.node().shape.end());
  return product_of(Op::Dot, a, b, shape, {batch_dims, summed_dims});
}

Value grouped_dot(Value a, Value b, Value bounds) {
  Dims shape{a.size(0), b.size(-1)};
  if (b.rank() == 2) shape.insert(shape.begin(), bounds.numel() - 1);
  return add(a.graph(), Op::GroupedDot, widened(a.dtype()), shape, {a, b, bounds}, {});
}

Value loose_dot(Value a, Value b) {
  return product_of(Op::Dot, a, b, {a.size(0), b.size(1)}, {0, 1, 1});
}

Value encode(Value x, Coding coding) {
  return add(x.graph(), Op::Encode, DType::I32,
             {x.size(0), x.size(1), LeftGroup{coding, x.size(2)}.words()}, {x},
             {static_cast<int64_t>(coding)});
}

Value coded_dot(Value a, Value b, Coding coding, int64_t block) {
  Dims shape = a.shape();
  shape.pop_back_n(has_groups(coding) ? 2 : b.rank() - 2);
  shape.push_back(b.size(has_groups(coding) ? 0 : 1));
  return add(a.graph(), Op::CodedDot, has_groups(coding) ? DType::F32 : DType::I32, shape, {a, b},
             {static_cast<int64_t>(coding), block});
}

Sliding Sliding::of(const Node& node) {
  const auto part = [&](int i) { return to_dims(Graph::part(node, i, node.rank() - 3)); };
  return {part(0), part(1), part(2)};
}

Value conv(Value x, Value filter, const Dims& positions, const Sliding& sliding) {
  return product_of(Op::Conv, x, filter, joined({x.size(0), x.size(1), filter.size(1)}, positions),
                    joined(sliding.strides, sliding.dilations, sliding.before));
}

Value conv_filter_grad(Value x, Value grad, const Dims& kernel, const Sliding& sliding) {
  return product_of(Op::ConvFilterGrad, x, grad,
                    joined({x.size(1), grad.size(2), x.size(2)}, kernel),
                    joined(sliding.strides, sliding.dilations, sliding.before));
}

Value conv_input_grad(Value grad, Value filter, const Dims& sizes, const Sliding& sliding) {
  return product_of(Op::ConvInputGrad, grad, filter,
                    joined({grad.size(0), grad.size(1), filter.size(2)}, sizes),
                    joined(sliding.strides, sliding.dilations, sliding.before));
}

Value softmax(Value x, int64_t dim, bool safe) {
  return derive(Op::Softmax, x.shape(), {x}, {dim, safe ? 1 : 0});
}

Value softmax_grad(Value grad, Value weights, int64_t dim) {
  return derive(Op::SoftmaxGrad, grad.shape(), {grad, weights}, {dim});
}

Values attend(Attention<Value> a) {
  Values operands;
  int64_t present = 0;
  for (int i = 0; const Value* operand : a.operands()) {
    if (*operand) operands.push_back(*operand);
    present |= (*operand ? 1 : 0) << i++;
  }
  const DType wide = widened(a.query.dtype());
  Dims shape = a.query.shape();
  const Dims attrs{present, a.causal ? 1 : 0, a.safe_softmax ? 1 : 0, a.few_queries ? 1 : 0};
  if (a.grad) {
    const Value call = add(a.query.graph(), Op::AttentionGrad, wide, shape, operands, attrs);
    return {result(call, 0, wide, shape), result(call, 1, wide, a.key.shape()),
            result(call, 2, wide, a.value.shape())};
  }
  shape.back() = a.value.size(-1);
  const Value call = derive(Op::Attention, shape, operands, attrs);
  const Value output = result(call, 0, call.dtype(), shape);
  shape.back() = 1;
  return {output, result(call, 1, wide, shape), result(call, 2, wide, shape)};
}

Value extern_call(Graph& graph, std::shared_ptr<const ExternCall> call, const Values& operands,
                  int num_results) {
  graph.externs.push_back(std::move(call));
  return add(graph, Op::Extern, DType::Bool, {}, operands,
             {length(graph.externs) - 1, num_results});
}

Value result(Value call, int index, DType dtype, const Dims& shape) {
  return add(call.graph(), Op::Result, dtype, shape, {call}, {index});
}

void check(Value failed) {
  if (failed.numel() == 0) return;
  derive(Op::Check, {}, {reshape(reduce(failed, Op::Max, range(0, failed.rank())), {})});
}

}  // namespace lazuli::ir
