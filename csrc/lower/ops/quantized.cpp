// Products with weights of 8 and 4 bits: Lazuli's own, and PyTorch's.
#include <ATen/Version.h>

#include "lower/helpers.h"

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
struct RoundedInput {
  RoundedInput(Call& c, int64_t groups, int64_t size) {
    Value x = c.stored("input").to(DType::F32);
    const int64_t rows = x.numel() / x.size(-1);
    x = reshape(with_width(reshape(x, {rows, x.size(-1)}), groups * size), {rows, groups, size});
    step = reduce(abs(x), Op::Max, {2}) / 127;
    // A denormal step is too coarse to keep the quotient in range.
    codes = clamp(round(x / where(eq(step, 0), 1, step)), -127, 127);
  }

  Value step, codes;
};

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

Value quantized_linear(Call& c) {
  // Up to here, decoding the weights for each row costs less than storing them for a matmul.
  constexpr int64_t kFewRows = 4;
  const bool has_tiles = !c.is_off_host;
  const Value weight = c.stored("weight");
  const bool has_nibbles = c.integer("bits") == 4;
  const int64_t size = (weight.size(2) - 1) * (has_nibbles ? 8 : 4);
  const auto [step, codes] = RoundedInput(c, weight.size(1), size);
  if (!has_tiles && codes.size(0) <= kFewRows)
    return sum(unsqueeze(codes * step, 1) * dequantized(c, weight, has_nibbles), {2, 3});
  if (const bool is_large = size > kLargestIntegerGroup; is_large || !has_tiles) {
    const DType sums = is_large && has_tiles ? DType::F64 : DType::F32;
    const Value right = move_dim(dequantized(c, weight, has_nibbles), 0, 2);
    return dot((codes * step).to(sums), right.to(sums), 0, 2).to(DType::F32);
  }
  const Value header = bitcast(concat({step, step * sum(codes, {2})}, 2), DType::I8);
  return coded_dot(bitcast(concat({header, codes.to(DType::I8)}, 2), DType::I32), weight,
                   has_nibbles ? Coding::NibbleGroups : Coding::ByteGroups);
}

Value integer_product(Call& c) {
  const Value a = c.stored("self");
  const Value b = transposed(c.stored("mat2"));
  if (c.is_off_host || a.size(1) == 0)
    return sum(unsqueeze(a, 1).to(DType::I32) * b.to(DType::I32), {2});
  const auto words = [](Value x) {
    return unsqueeze(bitcast(with_width(x, round_up(x.size(1), 4)), DType::I32), 1);
  };
  if (a.dtype() == DType::I8) return coded_dot(words(a), words(b), Coding::Bytes);
  // Unsigned rows are centred, and one more row, of ones, finds what that took off.
  const int64_t rows = a.size(0);
  const Value centred = (a ^ 128).to(DType::I8);
  const Value sums =
      coded_dot(words(pad(centred, like(centred, 1), {0, 0}, {1, 0})), words(b), Coding::Bytes);
  return narrow(sums, 0, 0, rows) + narrow(sums, 0, rows, 1) * 128;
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
  r.add({"_int_mm"}, integer_product);
  r.add({"_weight_int8pack_mm"}, [](Call& c) {
    const Value x = widen(c.stored("self"));
    return by_rows(x, c.stored("mat2").to(x.dtype())) * widen(c.stored("scales"));
  });
  r.add({"_weight_int4pack_mm_for_cpu"}, int4_product).when(has_regular_factors);
}

}  // namespace lazuli::lower
