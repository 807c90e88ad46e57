// Writes single StableHLO operations, with their types and constants.
#include "stablehlo/builder.h"

#include <cmath>
#include <iomanip>

#include "base/text.h"

namespace lazuli::stablehlo {
namespace {

std::string literal(DType dtype, ir::Word word) {
  if (dtype == DType::Bool) return word != 0 ? "true" : "false";
  if (!is_float(dtype)) return str(word);
  if (std::isfinite(ir::to_double(word))) {
    return str(std::scientific, std::setprecision(dtype == DType::F64 ? 16 : 8),
               ir::to_double(word));
  }
  uint64_t bits = 0;
  ir::store(&bits, dtype, word);
  return str("0x", std::hex, std::uppercase, bits);
}

}  // namespace

std::string type_of(DType dtype, DimsRef shape) {
  const char* element = dtype == DType::Bool ? "i1" : dtype == DType::U8 ? "ui8" : name(dtype);
  return str("tensor<", join(shape, "x"), shape.empty() ? "" : "x", element, ">");
}

std::string array_of(DimsRef values) {
  return values.empty() ? "array<i64>" : "array<i64: " + join(values, ", ") + ">";
}

std::string list_of(DimsRef values) { return "[" + join(values, ", ") + "]"; }

std::string Builder::fresh_name() { return "%" + std::to_string(names_++); }

void Builder::comment(const std::string& words) { text_ += "    // " + on_one_line(words) + "\n"; }

Tensor Builder::op(const std::string& name, const Tensors& operands, DType dtype, const Dims& shape,
                   const std::string& attributes, const std::string& region) {
  std::vector<std::string> names;
  std::vector<std::string> types;
  for (const Tensor& operand : operands) {
    names.push_back(operand.name);
    types.push_back(type_of(operand.dtype, operand.shape));
  }
  return {typed_op(name, join(names, ", "), join(types, ", "), {type_of(dtype, shape)}, attributes,
                   region),
          dtype, shape};
}

std::string Builder::typed_op(const std::string& name, const std::string& operands,
                              const std::string& from, const std::vector<std::string>& to,
                              const std::string& attributes, const std::string& region) {
  std::string result = fresh_name();
  const char* dialect = name.find('.') == std::string::npos ? "stablehlo." : "";
  const bool several = to.size() > 1;
  text_ += str("    ", result, several ? str(":", to.size()) : "", " = \"", dialect, name, "\"(",
               operands, ")", region, attributes.empty() ? "" : " {" + attributes + "}", " : (",
               from, ") -> ", several ? "(" + join(to, ", ") + ")" : to[0], location_, "\n");
  return result;
}

Tensor Builder::map(const std::string& name, const Tensors& operands) {
  return op(name, operands, operands.back().dtype, operands.back().shape);
}

std::string Builder::region(std::span<const DType> types,
                            llvm::function_ref<Tensor(const Tensors&)> body) {
  std::string outside = std::exchange(text_, "");
  Tensors x;
  std::vector<std::string> arguments;
  for (const DType type : types) {
    x.push_back({fresh_name(), type, {}});
    arguments.push_back(str(x.back().name, ": ", type_of(type, {})));
  }
  const Tensor result = body(x);
  return str(" ({\n    ^bb0(", join(arguments, ", "), "):\n",
             std::exchange(text_, std::move(outside)), "    stablehlo.return ", result.name, " : ",
             type_of(result.dtype, {}), "\n    })");
}

std::string Builder::combiner(Op combine, DType dtype) {
  return region(std::array{dtype, dtype}, [&](const Tensors& x) {
    return combine == ir::kReplace ? x[1] : elementwise(*this, combine, dtype, x);
  });
}

Tensor Builder::constant(DType dtype, ir::Word word, const Dims& shape) {
  const std::string value = str("value = dense<", literal(dtype, word), "> : ", type_of(dtype, {}));
  return broadcast(op("constant", {}, dtype, {}, value), shape);
}

Tensor Builder::integer(int64_t value, const Dims& shape) {
  return constant(DType::I64, value, shape);
}

Tensor Builder::like(const Tensor& model, double value) {
  return constant(model.dtype, ir::convert(ir::to_word(value), DType::F64, model.dtype),
                  model.shape);
}

Tensor Builder::iota(const Dims& shape, int64_t dim) {
  return op("iota", {}, DType::I64, shape, str("iota_dimension = ", dim, " : i64"));
}

// A sharding would not survive the way through a flat array.
Tensor Builder::reshape(const Tensor& x, const Dims& shape) {
  if (x.shape == shape) return x;
  if (x.unshaped) return reshape(*x.unshaped, shape);
  Tensor reshaped = op("reshape", {x}, x.dtype, shape);
  reshaped.unshaped = std::make_shared<Tensor>(x);
  return reshaped;
}

Tensor Builder::broadcast(const Tensor& x, const Dims& shape) {
  if (x.shape == shape) return x;
  return op("broadcast_in_dim", {x}, x.dtype, shape,
            "broadcast_dimensions = " + array_of(range(length(shape) - x.rank(), length(shape))));
}

Tensor Builder::transpose(const Tensor& x, const Dims& order) {
  if (std::ranges::is_sorted(order)) return x;
  Tensor turned =
      op("transpose", {x}, x.dtype, pick(x.shape, order), "permutation = " + array_of(order));
  turned.unturned = std::make_shared<Tensor>(x);
  turned.order = order;
  return turned;
}

Tensor Builder::slice(const Tensor& x, const Dims& starts, const Dims& sizes, const Dims& steps) {
  if (x.shape == sizes) return x;
  Dims limits;
  for (int i = 0; i < x.rank(); ++i) limits.push_back(starts[i] + (sizes[i] - 1) * steps[i] + 1);
  return op("slice", {x}, x.dtype, sizes,
            str("start_indices = ", array_of(starts), ", limit_indices = ", array_of(limits),
                ", strides = ", array_of(steps)));
}

Tensor Builder::concat(const Tensors& parts, int64_t dim) {
  if (parts.size() == 1) return parts[0];
  Dims shape = parts[0].shape;
  shape[dim] = 0;
  for (const Tensor& part : parts) shape[dim] += part.shape[dim];
  return op("concatenate", parts, parts[0].dtype, shape, str("dimension = ", dim, " : i64"));
}

Tensor Builder::convert(const Tensor& x, DType dtype) {
  return x.dtype == dtype ? x : op("convert", {x}, dtype, x.shape);
}

Tensor Builder::bitcast(Tensor x, DType dtype, const Dims& shape) {
  if (x.dtype == dtype) return reshape(x, shape);
  if (x.dtype == DType::Bool) x = convert(x, DType::U8);
  const DType stored = dtype == DType::Bool ? DType::U8 : dtype;
  const int64_t from = size_of(x.dtype);
  const int64_t to = size_of(stored);
  if (from < to) x = reshape(x, {product(shape), to / from});
  if (x.dtype != stored) {
    const Dims result = from < to   ? Dims{product(shape)}
                        : from > to ? joined(x.shape, Dims{from / to})
                                    : x.shape;
    x = op("bitcast_convert", {x}, stored, result);
  }
  return convert(reshape(x, shape), dtype);
}

Tensor Builder::compare(const char* direction, const Tensor& a, const Tensor& b) {
  return op("compare", {a, b}, DType::Bool, a.shape,
            str("comparison_direction = #stablehlo<comparison_direction ", direction, ">"));
}

}  // namespace lazuli::stablehlo
