// Products with weights of 8 and 4 bits: Lazuli's own, and PyTorch's.
#include <ATen/Version.h>

#include "lower/affine.h"
#include "lower/helpers.h"
#include "lower/integer_convolution.h"

namespace lazuli::lower {
namespace {

using ir::Coding;

// A group's sum has 32 bits, and a term reaches 255 * 127 where the weights are taken as unsigned.
constexpr int64_t kLargestIntegerGroup = 1 << 16;

// [m, k] by [n, k]
Value by_rows(Value x, Value weight) { return dot(x, transposed(weight), 0, 1); }

Value with_width(Value x, int64_t width) {
  return pad(x, like(x, 0), {0, 0}, {0, width - x.size(1)});
}

// Each [..., n] of bytes becomes [..., 2, n]: the low nibbles, and then the high ones.
Value nibbles_of(Call& c, Value bytes) {
  const int dim = bytes.rank() - 1;
  const Value shift = c.positions(2, dim, dim + 2).to(DType::I32) * 4;
  return (unsqueeze(bytes, dim).to(DType::I32) >> shift) & 15;
}

// The input of quantized_linear, as [rows, groups, size].
Value input_in_groups(Call& c, int64_t groups, int64_t size) {
  const Value x = c.stored("input").to(DType::F32);
  const int64_t rows = x.numel() / x.size(-1);
  return reshape(with_width(reshape(x, {rows, x.size(-1)}), groups * size), {rows, groups, size});
}

// Of [rows, groups, blocks, block].
Value bound_of_blocks(Value x, bool of_sums) {
  if (!of_sums) return reduce(abs(x), Op::Max, {3});
  const int64_t words = x.size(3) / 4;
  const Dims blocks = with_size(x.shape(), 3, 1);
  x = reshape(abs(x) * 0.125, {x.numel() / x.size(3), words, 2, 2});
  const Value pairs = narrow(x, 3, 0, 1) + narrow(x, 3, 1, 1);
  Value halves = pairs;
  for (int64_t n = words / 2; n > 0; n /= 2)
    halves = narrow(halves, 1, 0, n) + narrow(halves, 1, n, n);
  return reshape(reduce(maximum(pairs, halves * 0.5), Op::Max, {1, 2}), blocks);
}

// The values that `encode` leaves, in plain primitives.
Value rounded_in_groups(Value x, ir::LeftGroup group) {
  const Dims shape = x.shape();
  x = reshape(x, {shape[0], shape[1], group.blocks(), group.block()});
  const Value bounds = bound_of_blocks(x, group.bounds_sums());
  const Value largest = reduce(bounds, Op::Max, {2});
  const float units = ir::LeftGroup::units_in_a_bound(group.bounds_sums());
  const auto most = static_cast<float>(group.largest_multiplier());
  // XLA would multiply by the reciprocal of a constant or a broadcast, which rounds another way.
  const Value divisor = where(isnan(largest), largest, units * most);
  const Value step = maximum(largest / divisor, ir::LeftGroup::kLeastStep);
  const Value unit = clamp(ceil(bounds / (step * units)), 1, most) * step;
  return reshape(round(x / where(isnan(x), x, unit)) * unit, shape);
}

// With shifts and no bitcast, so that XLA fuses it into its reader.
Value dequantized(Call& c, Value weight, bool has_nibbles) {
  const Value header = narrow(weight, 2, 0, 1);
  const Value words = reshape(narrow(weight, 2, 1, weight.size(2) - 1),
                              {weight.size(0), weight.size(1), weight.size(2) - 1, 1, 1});
  const Value bits_below = c.positions(4, 4, 5).to(DType::I32) * 8;
  // A word's low nibbles come first.
  Value codes = has_nibbles ? words >> (bits_below + c.positions(2, 3, 5).to(DType::I32) * 4) & 15
                            : words << (24 - bits_below) >> 24;
  codes = reshape(codes, with_size(weight.shape(), 2, codes.numel() / header.numel()));
  const Value scale = reinterpret(header << 16, DType::F32);
  return scale * codes.to(DType::F32) + reinterpret(header & ~int64_t{0xFFFF}, DType::F32);
}

// `left` is [rows, groups, size]. Scales, offsets and products are all sums over a group's words,
// so that XLA reads the weight in one launch.
Value word_by_word(Call& c, Value left, Value weight, bool has_nibbles) {
  const int64_t per_word = has_nibbles ? 8 : 4;
  const Value words = unsqueeze(weight, 0);
  const Value padded = unsqueeze(pad(left, like(left, 0), {0, 0, per_word}, {0, 0, 0}), 1);
  Value products;
  for (int64_t i = 0; i < per_word; ++i) {
    const Value codes =
        has_nibbles ? words >> (i % 4 * 8 + i / 4 * 4) & 15 : words << (24 - i * 8) >> 24;
    const Value term = codes.to(DType::F32) * narrow(padded, 3, i, weight.size(2), per_word);
    products = products ? products + term : term;
  }
  const auto of_header = [&](Value bits) {
    const Value is_header = eq(c.positions(weight.size(2), 3, 4), 0);
    return sum(where(is_header, reinterpret(bits, DType::F32), 0), {3});
  };
  return sum(of_header(words << 16) * sum(products, {3}) +
                 of_header(words & ~int64_t{0xFFFF}) * sum(padded, {3}),
             {2, 3});
}

Value quantized_linear(Call& c) {
  // Up to here, decoding the weights for each row costs less than storing them for a matmul.
  constexpr int64_t kFewRows = 4;
  const bool has_tiles = !c.is_off_host;
  const Value weight = c.stored("weight");
  const bool has_nibbles = c.integer("bits") == 4;
  const auto group = ir::LeftGroup::meeting(has_nibbles ? Coding::NibbleGroups : Coding::ByteGroups,
                                            weight.size(2));
  const Value x = input_in_groups(c, weight.size(1), group.size);
  if (has_tiles && group.size <= kLargestIntegerGroup)
    return coded_dot(encode(x, group.coding), weight, group.coding);
  const Value left = rounded_in_groups(x, group);
  if (!has_tiles && x.size(0) <= kFewRows) return word_by_word(c, left, weight, has_nibbles);
  const Value right = dequantized(c, weight, has_nibbles);
  const DType sums = has_tiles ? DType::F64 : DType::F32;
  return dot(left.to(sums), move_dim(right, 0, 2).to(sums), 0, 2).to(DType::F32);
}

// Applies `each` to every element. An array that the program has padded is padded afterwards
// instead, so that only the result is stored.
Value before_padding(Value x, llvm::function_ref<Value(Value)> each) {
  if (x.node().op != Op::Pad) return each(x);
  const Value inner = operand_of(x, 0);
  const Value fill = operand_of(x, 1);
  if (inner.size(1) != x.size(1) || inner.numel() == 0) return each(x);
  Box box = Box::whole(inner.shape());
  box.starts = x.node().attrs;
  return update(broadcast(each(fill), x.shape()), each(inner), box);
}

// The factors are positive, so the bounds of a convolution's activation can join those of the
// codes.
Value codes_of(Value x, Value factors, int64_t zero) {
  // Added to this, a small float is rounded to the integer in the sum's low bits.
  constexpr double kRounder = 0x1.8p23;
  x = x.to(DType::F32);
  Value inner = x;
  const auto bound_by = [&](Op op) {
    const bool is_bounded = inner.node().op == op && operand_of(inner, 1).node().op == Op::Constant;
    return is_bounded ? ir::to_double(operand_of(inner, 1).node().attrs[0]) : kNaN;
  };
  const double most = bound_by(Op::Min);
  if (most > 0) inner = operand_of(inner, 0);
  if (zero == 0 && bound_by(Op::Max) == 0) inner = operand_of(inner, 0);
  const Affine of_sums = Affine::of(inner);
  const auto lesser = [](Value a, Value b) { return where(a < b, a, b); };
  Value highest = like(x, 255 - zero);
  if (of_sums.scale && most > 0) highest = lesser(factors * most, highest);
  const Value steps = of_sums.scale ? of_sums.then(factors, {}).value() : x * factors;
  const Value inside = lesser(where(steps > -zero, steps, -zero), highest);
  return reinterpret(inside + (kRounder + static_cast<double>(zero)), DType::I32).to(DType::U8);
}

// src/_lazuli/quantization/convolution.py defines it.
Value quantized_convolution(Call& c) {
  const Dims& shape = c.result().sizes;
  const int dims = length(shape) - 2;
  const int64_t zero = c.integer("zero");
  const ByteConvolution work{
      {c.ints("stride", dims), c.ints("dilation", dims), c.ints("padding", dims)},
      {shape.begin() + 2, shape.end()},
      c.integer("groups"),
      constant(c.graph, DType::U8, zero),
      c.integer("block")};
  const int64_t channels = c.sizes("input")[1];
  const Value numbers = bitcast(c.stored("numbers"), DType::F32);
  const auto part = [&](int64_t first, int64_t count) {
    return along(narrow(numbers, 0, first, count), 1, dims + 2);
  };
  const Value codes = before_padding(c.stored("input"),
                                     [&](Value x) { return codes_of(x, part(0, channels), zero); });
  const Value sums = convolve_bytes(work, codes, c.stored("words"), c.is_off_host).to(DType::F32);
  return fma(sums, part(channels, shape[1]), part(channels + shape[1], shape[1]));
}

Value integer_product(Call& c) {
  const Value a = c.stored("self");
  const Value b = transposed(c.stored("mat2"));
  if (c.is_off_host || a.size(1) == 0)
    return sum(unsqueeze(a, 1).to(DType::I32) * b.to(DType::I32), {2});
  const auto words = [](Value x) {
    return unsqueeze(bitcast(with_width(x, round_up(x.size(1), 4)), DType::I32), 0);
  };
  return coded_dot(words(a), words(b),
                   a.dtype() == DType::I8 ? Coding::Bytes : Coding::UnsignedBytes);
}

// ATen packs blocks of 32 rows, or of 64 with AVX-512, with the sum outermost. A byte pairs a row
// with the one half a block on; in a last, shorter block and without AVX, with its neighbour.
Value unpacked_int4(Call& c) {
  const Value bytes = flatten(c.stored("mat2"));
  const int64_t rows = c.sizes("mat2")[0];
  const int64_t depth = 2 * c.sizes("mat2")[1];
  const std::string capability = at::get_cpu_capability();
  const int64_t block = capability == "AVX512" ? 64 : 32;
  const auto blocks = [&](int64_t first, int64_t count, int64_t width) {
    const Value codes =
        nibbles_of(c, reshape(narrow(bytes, 0, first * depth / 2, count * width * depth / 2),
                              {count, depth, width / 2}));
    const bool by_halves = width == block && capability.starts_with("AVX");
    return reshape(permute(codes, by_halves ? Dims{1, 0, 2, 3} : Dims{1, 0, 3, 2}),
                   {depth, count * width});
  };
  Values parts;
  if (rows >= block) parts.push_back(blocks(0, rows / block, block));
  if (rows % block != 0) parts.push_back(blocks(rows - rows % block, 1, rows % block));
  return concat(parts, 1);
}

Value int4_product(Call& c) {
  const Value x = widen(c.stored("self"));
  const Value factors = widen(c.stored("qScaleAndZeros"));
  const Dims shape{factors.size(0), 1, factors.size(1)};
  const auto factor = [&](int64_t which) { return reshape(narrow(factors, 2, which, 1), shape); };
  const Value codes = reshape(unpacked_int4(c), with_size(shape, 1, c.integer("qGroupSize")));
  return dot(reshape(x, {x.size(0), codes.size(0), codes.size(1)}),
             (codes - 8).to(x.dtype()) * factor(0) + factor(1), 0, 2);
}

// ATen checks little of the scales' shape, and reads them as if they were contiguous.
bool has_regular_factors(const Signature& call) {
  const Dims& weight = call["mat2"].layout.sizes;
  const int64_t size = call["qGroupSize"].ints[0];
  return 2 * weight[1] % size == 0 && weight[0] % 2 == 0 && product(weight) > 0 &&
         call["qScaleAndZeros"].layout.sizes == Dims{2 * weight[1] / size, weight[0], 2};
}

}  // namespace

void add_quantized(Registry& r) {
  r.add({"quantized_linear"}, quantized_linear);
  r.add({"quantized_convolution"}, quantized_convolution);
  r.add({"_int_mm"}, integer_product);
  r.add({"_weight_int8pack_mm"}, [](Call& c) {
    const Value x = widen(c.stored("self"));
    return by_rows(x, c.stored("mat2").to(x.dtype())) * widen(c.stored("scales"));
  });
  r.add({"_weight_int4pack_mm_for_cpu"}, int4_product).when(has_regular_factors);
}

}  // namespace lazuli::lower
