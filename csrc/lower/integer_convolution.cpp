#include "lower/integer_convolution.h"

#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// As [n, spatial..., group, channel], with all that the windows read.
Value padded_bytes(const ByteConvolution& work, Value x, int64_t groups, const Dims& kernel,
                   int64_t channels) {
  const int dims = length(kernel);
  x = move_dim(x, 1, dims + 1);
  x = reshape(x, joined(with_size(x.shape(), dims + 1, groups), Dims{x.size(-1) / groups}));
  Dims after(x.rank(), 0);
  after.back() = channels - x.size(-1);
  for (int i = 0; i < dims; ++i) {
    const int64_t needed = (work.positions[i] - 1) * work.sliding.strides[i] +
                           (kernel[i] - 1) * work.sliding.dilations[i] + 1;
    after[1 + i] = std::max<int64_t>(needed - work.sliding.before[i] - x.size(1 + i), 0);
  }
  return pad(x, work.zero, joined({0}, work.sliding.before, Dims{0, 0}), after);
}

// As [n, spatial..., group, word]. An image's few channels lie apart, so vectors of them are joined
// by shifts.
Value padded_words(const ByteConvolution& work, Value x, const Dims& kernel, int64_t words) {
  if (words > 1 || work.groups > 1)
    return bitcast(padded_bytes(work, x, work.groups, kernel, 4 * words), DType::I32);
  Value word = narrow(x, 1, 0, 1).to(DType::I32);
  for (int64_t i = 1; i < x.size(1); ++i) word = word | narrow(x, 1, i, 1).to(DType::I32) << 8 * i;
  ByteConvolution of_words = work;
  of_words.zero = work.zero.to(DType::I32) * 0x01010101;
  return padded_bytes(of_words, word, 1, kernel, 1);
}

// Its spatial dimensions become positions, and the kernel's follow at the end.
Value windows_of(const ByteConvolution& work, Value x, const Dims& kernel) {
  for (int i = 0; i < length(kernel); ++i) {
    x = window(x, 1 + i, kernel[i], work.sliding.strides[i], work.sliding.dilations[i]);
    x = narrow(x, 1 + i, 0, work.positions[i]);
  }
  return x;
}

// Floats hold so few products exactly, and multiply them as fast as integers would.
Value depthwise_sums(const ByteConvolution& work, Value x, Value filter, const Dims& kernel) {
  const int dims = length(kernel);
  const int64_t channels = x.size(1);
  // [n, positions..., channel, 1, kernel...] by [channel, multiplier, kernel...]
  x = windows_of(work, padded_bytes(work, x, channels, kernel, 1), kernel);
  filter = move_dim(narrow(filter, dims + 1, 0, channels), dims + 1, 0);
  const Value sums = sum(x.to(DType::F32) * filter.to(DType::F32), range(dims + 3, 2 * dims + 3));
  return reshape(sums, joined({x.size(0)}, work.positions, Dims{channels * filter.size(1)}));
}

Value sums_in_floats(const ByteConvolution& work, Value x, Value filter, const Dims& kernel) {
  const int dims = length(kernel);
  const int64_t channels = x.size(1) / work.groups;
  const int64_t last = dims + 1;
  filter = work.is_depthwise(x.size(1))
               ? unsqueeze(move_dim(narrow(filter, last, 0, work.groups), last, 0), 2)
               : move_dim(narrow(filter, last, 0, channels), last, 1);
  const int64_t outputs = filter.numel() / (channels * product(kernel));
  filter = reshape(filter, joined({work.groups, outputs / work.groups, channels}, kernel));
  x = permute(padded_bytes(work, x, work.groups, kernel, channels),
              joined({0, last, last + 1}, range(1, last)));
  const Value sums = conv(x.to(DType::F32), filter.to(DType::F32), work.positions,
                          {work.sliding.strides, work.sliding.dilations, Dims(dims, 0)});
  return reshape(sums, joined({x.size(0), outputs}, work.positions));
}

// scale * (bytes - zero), where the other two vary along the first dimension at most.
struct Dequantized {
  Value bytes, zero, scale;

  static std::optional<Dequantized> of(Value x) {
    // None of these changes a byte, or its distance from a zero point.
    const auto unwidened = [&](Value v) {
      while (v.node().op == Op::Convert && size_of(v.dtype()) >= 4 &&
             (is_float(v.dtype()) || !is_float(operand_of(v, 0).dtype())))
        v = operand_of(v, 0);
      return v;
    };
    const auto is_per_row = [&](Value v) {
      return v.numel() == 1 || v.shape() == with_size(Dims(x.rank(), 1), 0, x.size(0));
    };
    const Value product = unwidened(x);
    if (x.dtype() != DType::F32 || product.node().op != Op::Mul) return {};
    Dequantized parts{unwidened(operand_of(product, 0)), {}, operand_of(product, 1)};
    if (parts.bytes.node().op == Op::Sub && size_of(parts.bytes.dtype()) >= 4) {
      parts.zero = unwidened(operand_of(parts.bytes, 1));
      parts.bytes = unwidened(operand_of(parts.bytes, 0));
      if (is_float(parts.zero.dtype()) || !is_per_row(parts.zero)) return {};
    } else {
      parts.zero = constant(x.graph(), DType::I64, 0);
    }
    const DType stored = parts.bytes.dtype();
    if ((stored != DType::I8 && stored != DType::U8) || parts.bytes.shape() != x.shape() ||
        !is_float(product.dtype()) || size_of(product.dtype()) < 4 || !is_per_row(parts.scale))
      return {};
    return parts;
  }

  // The same values, from bytes of this type.
  void store_as(DType dtype) {
    zero = zero.to(DType::F64);
    if (bytes.dtype() == dtype) return;
    bytes = (bytes.to(DType::U8) ^ 128).to(dtype);
    zero = zero + (dtype == DType::U8 ? 128 : -128);
  }
};

}  // namespace

Value convolve_bytes(const ByteConvolution& work, Value x, Value words, bool is_off_host) {
  const int dims = length(work.positions);
  const Dims filter_shape = words.shape();
  const Dims kernel(filter_shape.begin() + 1, filter_shape.end() - 1);
  if (is_off_host) return sums_in_floats(work, x, bitcast(words, DType::I8), kernel);
  if (work.is_depthwise(x.size(1)))
    return move_dim(depthwise_sums(work, x, bitcast(words, DType::I8), kernel), dims + 1, 1);
  // The format pads channels to two words. What bounds a block bounds each of its words.
  const bool is_one_word = x.size(1) / work.groups <= 4;
  if (is_one_word) words = narrow(words, dims + 1, 0, 1);
  x = padded_words(work, x, kernel, words.size(-1));
  x = permute(windows_of(work, x, kernel), joined(joined({dims + 1}, range(0, dims + 1)),
                                                  range(dims + 3, 2 * dims + 3), Dims{dims + 2}));
  const int64_t outputs = words.size(0);
  words = reshape(words, joined({work.groups}, with_size(words.shape(), 0, outputs / work.groups)));
  const int64_t block = std::min(work.block, words.size(-1));
  const Value sums = move_dim(coded_dot(x, words, ir::Coding::UnsignedBytes, block), 0, dims + 1);
  return move_dim(reshape(sums, joined({x.size(1)}, work.positions, Dims{outputs})), dims + 1, 1);
}

Value convolve_dequantized(Value x, Value filter, const ir::Sliding& sliding, const Dims& positions,
                           int64_t groups) {
  // Products of up to 255 * 128 then fit in 32 bits.
  constexpr int64_t kMostTerms = 1 << 16;
  // With fewer channels in a group, most of each word or of each vector would be padding.
  constexpr int64_t kFewestChannels = 8;
  auto left = Dequantized::of(x);
  auto right = Dequantized::of(filter);
  if (!left || !right || left->zero.numel() != 1 || left->scale.numel() != 1 || x.numel() == 0 ||
      std::min(filter.size(0) / groups, filter.size(1)) < kFewestChannels ||
      filter.numel() / filter.size(0) > kMostTerms)
    return {};
  left->store_as(DType::U8);
  right->store_as(DType::I8);
  const int rank = x.rank();
  const int64_t outputs = filter.size(0);
  const Value none = constant(x.graph(), DType::U8, 0);
  const Value bytes = move_dim(right->bytes, 1, rank - 1);
  const Value words = bitcast(pad(bytes, like(bytes, 0), Dims(rank, 0),
                                  with_size(Dims(rank, 0), rank - 1, -bytes.size(-1) & 3)),
                              DType::I32);
  const ByteConvolution work{sliding, positions, groups, none, 0};
  const auto wide = [](Value v) { return v.to(DType::F64); };
  const auto by_output = [&](Value v) {
    return v.numel() == 1 ? reshape(v, {}) : along(v, 1, rank);
  };
  // What the zero points add follows from the sums over channels, for each position and each tap.
  const auto in_groups = [&](Value v, int64_t dim) {
    Dims shape = with_size(v.shape(), dim, v.size(dim) / groups);
    shape.insert(shape.begin() + dim, groups);
    return reshape(v, shape);
  };
  const Dims filter_shape = filter.shape();
  const Dims kernel(filter_shape.begin() + 2, filter_shape.end());
  const Value left_zero = reshape(left->zero, {});
  const Value taps = wide(sum(in_groups(right->bytes, 0).to(DType::I32), {2}));
  const Value centred =
      wide(sum(in_groups(left->bytes, 1).to(DType::I32), {2})) - left_zero * filter.size(1);
  const Value ones = like(left_zero, 1);
  const Value inside =
      conv(broadcast(ones, with_size(centred.shape(), 0, 1)), taps, positions, sliding);
  const Value windows =
      conv(centred, broadcast(ones, joined({groups, 1, 1}, kernel)), positions, sliding);
  const Dims shape = joined({x.size(0), outputs}, positions);
  const Value spread =
      reshape(broadcast(windows, with_size(windows.shape(), 2, outputs / groups)), shape);
  const Value sums = wide(convolve_bytes(work, left->bytes, words, false)) -
                     left_zero * reshape(inside, with_size(shape, 0, 1)) -
                     by_output(right->zero) * spread;
  return (sums * (wide(reshape(left->scale, {})) * wide(by_output(right->scale)))).to(DType::F32);
}

}  // namespace lazuli::lower
