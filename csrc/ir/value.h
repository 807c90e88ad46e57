#pragma once

#include <concepts>

#include "ir/coding.h"
#include "ir/graph.h"

// Builds graphs: one function for each primitive, which infers its type.
namespace lazuli::ir {

class Value {
 public:
  Value() = default;
  Value(Graph& graph, Id id) : graph_(&graph), id_(id) {}

  explicit operator bool() const { return graph_ != nullptr; }
  [[nodiscard]] Graph& graph() const { return *graph_; }
  [[nodiscard]] Id id() const { return id_; }
  // Valid until the next node is added.
  [[nodiscard]] const Node& node() const { return (*graph_)[id_]; }
  [[nodiscard]] DType dtype() const { return node().dtype; }
  [[nodiscard]] Dims shape() const { return node().shape; }
  [[nodiscard]] int rank() const { return node().rank(); }
  [[nodiscard]] int64_t numel() const { return node().numel(); }
  [[nodiscard]] int64_t size(int64_t dim) const {
    return node().shape[dim < 0 ? dim + rank() : dim];
  }
  [[nodiscard]] Value to(DType dtype) const;

 private:
  Graph* graph_ = nullptr;
  Id id_ = kNone;
};

using Values = Small<Value>;

// The elements of an input buffer, as a vector. `changing` hints that they differ from run to run,
// so that preparing them once would not pay. attrs: index, changing
Value input(Graph& graph, int index, DType dtype, int64_t numel, bool changing = false);
// A scalar given at each run, F64 or I64. attrs: index
Value param(Graph& graph, int index, DType dtype);
// attrs: the word
Value constant_word(Graph& graph, DType dtype, Word word);
// 0, 1, ... as an I64 vector.
Value iota(Graph& graph, int64_t count);

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <Number T>
Value constant(Graph& graph, DType dtype, T value) {
  if constexpr (std::floating_point<T>) {
    return constant_word(graph, dtype, convert(to_word(value), DType::F64, dtype));
  } else {
    return constant_word(graph, dtype, convert(value, DType::I64, dtype));
  }
}

// Operands of elementwise primitives have one type, and broadcast as in NumPy.
Value apply(Op op, const Values& operands);
Value reinterpret(Value x, DType dtype);
Dims broadcast_shapes(DimsRef a, DimsRef b);

Value reshape(Value x, const Dims& shape);
// attrs: the operand's dimension for each of the result's
Value permute(Value x, const Dims& order);
Value broadcast(Value x, const Dims& shape);
// Reads the last dimension's bytes as another type.
Value bitcast(Value x, DType dtype);

// A box in an array. A step may be negative. Where `params` is not -1, that I64 parameter is
// added to the start; whoever runs the graph keeps the box inside. attrs: starts, steps, params
struct Box {
  Dims starts, sizes, steps, params;
  static Box whole(const Dims& shape);
  static Box of(const Node& slice_or_update, const Dims& sizes);
  [[nodiscard]] bool is_static() const;
};
Value slice(Value x, const Box& box);
Value update(Value base, Value value, const Box& box);

// Sliding windows along `dim`, which then counts them; a new last dimension runs through one.
// attrs: dim, step, dilation
Value window(Value x, int64_t dim, int64_t size, int64_t step, int64_t dilation = 1);
// `fill` is a scalar. attrs: the amounts before; the rest follows from the shape
Value pad(Value x, Value fill, const Dims& before, const Dims& after);
// attrs: dim
Value concat(const Values& parts, int64_t dim);

// For each dimension of x, `follows` holds the result dimension that indexes it, or -1 to take the
// next of `indices`: I64 arrays that broadcast to the result, clamped into range. attrs: follows
Value gather(Value x, const Values& indices, const Dims& follows, const Dims& shape);
// The reverse of gather, in row-major order of `updates`. attrs: follows, combine
Value scatter(Value base, Value updates, const Values& indices, const Dims& follows, Op combine);

// Reduced dimensions stay, with size 1. attrs: combine
Value reduce(Value x, Op combine, const Dims& dims);
// Inclusive. attrs: combine, dim
Value scan(Value x, Op combine, int64_t dim);

// These two stay whole until attention has been recognized, and no back end sees them. A `safe`
// softmax of nothing but -inf gives zeros, and not NaN. attrs: dim, safe
Value softmax(Value x, int64_t dim, bool safe);
// `weights` are the softmax's result. attrs: dim
Value softmax_grad(Value grad, Value weights, int64_t dim);

// These two are only made for a back end that is off the host. On it, ATen's libraries do better.
// The I64 positions of the `count` least integers along the last dimension, in stable order.
Value argsort(Value keys, int64_t count);
// The unscaled Fourier transform of [..., n, 2], whose last dimension is real and imaginary parts.
Value fft(Value pairs);

// Products take F16, BF16, F32 or F64, and return the widened type.
// [batch..., m..., k...] by [batch..., k..., n...] gives [batch..., m..., n...].
// attrs: the number of batch dimensions, the number of k dimensions
Value dot(Value a, Value b, int batch_dims, int summed_dims);
// Group i is the range from bounds[i] to bounds[i + 1], which are I32 and do not fall.
// [m, k] by [groups, k, n] gives [m, n]: the groups are of the rows, and other rows are zeros.
// [m, k] by [k, n] gives [groups, m, n]: they are of the sum. It is only made for the host.
Value grouped_dot(Value a, Value b, Value bounds);
// A dot of two F32 matrices that may be only as true as TF32. It has a third attribute.
Value loose_dot(Value a, Value b);

// These two are only made for a back end on the host.
// F32 [m, groups, size] becomes the words of LeftGroups. attrs: the coding
Value encode(Value x, Coding coding);
// With groups, words [m, groups, words] by words [n, groups, words] gives F32 [m, n]. Without,
// words [batch, m..., k...] by words [batch, n, k...] gives I32 [batch, m..., n]; and `block`, if
// not 0, counts words of the last k. attrs: the coding, block
Value coded_dot(Value a, Value b, Coding coding, int64_t block = 0);

// How a filter slides over each spatial dimension. The input is read as zero outside its bounds,
// and the first window starts `before` elements early. attrs: strides, dilations, before
struct Sliding {
  Dims strides, dilations, before;
  static Sliding of(const Node& node);
};
// [n, group, in, spatial...] by [group, out, in, kernel...] gives [n, group, out, positions...].
Value conv(Value x, Value filter, const Dims& positions, const Sliding& sliding);
// The gradient of conv for its filter.
Value conv_filter_grad(Value x, Value grad, const Dims& kernel, const Sliding& sliding);
// And for its input. It is only made for a back end that is off the host.
Value conv_input_grad(Value grad, Value filter, const Dims& sizes, const Sliding& sliding);

// attrs: the position in Graph::externs, the number of results
Value extern_call(Graph& graph, std::shared_ptr<const ExternCall> call, const Values& operands,
                  int num_results);
// attrs: index
Value result(Value call, int index, DType dtype, const Dims& shape);
// Fails the run if any element of `failed` is true.
void check(Value failed);

}  // namespace lazuli::ir
