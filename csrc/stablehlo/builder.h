// The tools with which a graph's primitives become StableHLO text.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <functional>
#include <string>
#include <vector>

#include "ir/graph.h"

namespace lazuli::stablehlo {

using ir::DType;
using ir::Op;

struct Tensor {
  std::string name;
  DType dtype = DType::Bool;
  Dims shape;
  std::shared_ptr<const Tensor> unshaped = {};  // What it is a reshape of, if anything.
  std::shared_ptr<const Tensor> unturned = {};  // The same for a transpose, with its order.
  Dims order = {};

  [[nodiscard]] int rank() const { return length(shape); }
  [[nodiscard]] int64_t numel() const { return product(shape); }
};
using Tensors = std::vector<Tensor>;

// What a product of fp32 operands may round them to. The names are StableHLO's.
enum class Precision : uint8_t { Highest, High, Default };

std::string type_of(DType dtype, DimsRef shape);
std::string array_of(DimsRef values);
std::string list_of(DimsRef values);

// Writes the body of a function, in MLIR's generic syntax, which does not change between releases.
// The methods that only move data write nothing if there is nothing to do.
class Builder {
 public:
  // For the operands and results of a gather or a scatter: the partitioner may split these
  // dimensions at most.
  std::function<Tensor(const Tensor&, DimsRef)> evenly;

  [[nodiscard]] const std::string& text() const { return text_; }
  void comment(const std::string& words);
  // XLA's metadata keeps this name for the operations that follow.
  void locate(const std::string& name) { location_ = " loc(\"" + name + "\")"; }

  // `name` is in the stablehlo dialect, unless it names another.
  Tensor op(const std::string& name, const Tensors& operands, DType dtype, const Dims& shape,
            const std::string& attributes = "", const std::string& region = "");
  // The same with any types, written out. It returns the name of the result, or of all of them.
  std::string typed_op(const std::string& name, const std::string& operands,
                       const std::string& from, const std::vector<std::string>& to,
                       const std::string& attributes = "", const std::string& region = "");
  // Its result has the type of its last operand.
  Tensor map(const std::string& name, const Tensors& operands);
  // A region on scalars of these types.
  std::string region(std::span<const DType> types, llvm::function_ref<Tensor(const Tensors&)> body);
  // The region of a reduction or a scatter.
  std::string combiner(Op combine, DType dtype);

  Tensor constant(DType dtype, ir::Word word, const Dims& shape = {});
  Tensor integer(int64_t value, const Dims& shape = {});
  Tensor like(const Tensor& model, double value);
  Tensor iota(const Dims& shape, int64_t dim);

  Tensor reshape(const Tensor& x, const Dims& shape);
  Tensor broadcast(const Tensor& x, const Dims& shape);
  Tensor transpose(const Tensor& x, const Dims& order);
  Tensor slice(const Tensor& x, const Dims& starts, const Dims& sizes, const Dims& steps);
  Tensor concat(const Tensors& parts, int64_t dim);
  Tensor convert(const Tensor& x, DType dtype);
  // Between types of any size. The result has the given shape.
  Tensor bitcast(Tensor x, DType dtype, const Dims& shape);
  Tensor compare(const char* direction, const Tensor& a, const Tensor& b);

 private:
  std::string fresh_name();

  std::string text_, location_;
  int names_ = 0;
};

// elementwise.cpp. The operands already have the result's shape.
Tensor elementwise(Builder& b, Op op, DType dtype, const Tensors& x);

// boxes.cpp. `offsets` holds the run-time part of each start: an i64 scalar, or a nameless tensor.
Tensor slice(Builder& b, const ir::Node& node, const Tensor& x, const Tensors& offsets);
Tensor update(Builder& b, const ir::Node& node, const Tensors& x, const Tensors& offsets);
Tensor pad(Builder& b, const ir::Node& node, const Tensors& x);
// An array of `fill`, in which the elements of `x` start at `before` and lie `steps` apart.
Tensor padded(Builder& b, const Tensor& x, const Tensor& fill, const Dims& before,
              const Dims& steps, const Dims& shape);

// indexing.cpp
Tensor gather(Builder& b, const ir::Node& node, const Tensors& x);
Tensor scatter(Builder& b, const ir::Node& node, const Tensors& x);
Tensor window(Builder& b, const ir::Node& node, const Tensor& x);

// transforms.cpp
Tensor argsort(Builder& b, const ir::Node& node, const Tensor& keys);
Tensor fft(Builder& b, const Tensor& pairs);

// sums.cpp
Tensor reduce(Builder& b, const ir::Node& node, const Tensor& x);
Tensor scan(Builder& b, const ir::Node& node, const Tensor& x);
Tensor dot(Builder& b, const ir::Node& node, const Tensors& x, Precision precision);
Tensor conv(Builder& b, const ir::Node& node, const Tensors& x, Precision precision);
Tensor conv_input_grad(Builder& b, const ir::Node& node, const Tensors& x, Precision precision);

}  // namespace lazuli::stablehlo
