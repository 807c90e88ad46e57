// Operators that make each output from a few inputs, one dimension at a time: resizing, and
// padding by reflection or replication. One description gives each and its gradient.
#include "lower/helpers.h"
#include "lower/interpolation.h"
#include "lower/layouts.h"

namespace lazuli::lower {
namespace {

// For one dimension: output i is the sum over taps of weight[i] * input[index[i]].
struct Tap {
  Value index;
  Value weight;  // Null for 1.
};
using Taps = Small<Tap>;

struct Axis {
  int number;  // Among the resampled dimensions, of which there are `count`.
  int count;
  int64_t in, out;
};
using Describe = std::function<Taps(Call&, const Axis&)>;

Value weighted(Value x, const Tap& tap, int64_t dim) {
  return tap.weight ? x * along(tap.weight, dim, x.rank()) : x;
}

// Eager blends bytes in fixed point, with as many bits as leave the largest weight in an int16.
Value blend_bytes(Value x, int64_t dim, const Taps& taps) {
  const Value first = where(eq(taps[0].index, taps[1].index), 1, taps[0].weight);
  const Values weights{first, where(eq(first, 1), 0, taps[1].weight)};
  const Value largest = reshape(reduce(maximum(weights[0], weights[1]), Op::Max, {0}), {});
  const Value bits = 14 + (largest * 0x1p15 + 0.5 < 0x1p15).to(DType::I32);
  Value total = 1 << (bits - 1);
  for (int k = 0; k < 2; ++k) {
    const Value weight = (weights[k] * (1 << bits).to(DType::F64) + 0.5).to(DType::I32);
    total = total + take_along(x, dim, taps[k].index).to(DType::I32) * along(weight, dim, x.rank());
  }
  return minimum(total >> bits, 255).to(DType::U8);
}

void add_resampler(Registry& r, const std::string& family, int dims, const Describe& describe,
                   bool floats_only) {
  Lowering& forward = r.add({family.c_str()}, [=](Call& c) {
    Value x = c.stored("self");
    // The last dimension is gathered element by element, so it goes when the array is smallest.
    // Bytes are rounded after each dimension, and keep eager's order.
    const bool shrinks = c.result().numel() < x.numel() && x.dtype() != DType::U8;
    for (int turn = 0; turn < dims; ++turn) {
      const int i = shrinks ? turn : dims - 1 - turn;
      const int64_t dim = x.rank() - dims + i;
      const Taps taps = describe(c, {i, dims, x.size(dim), c.result().sizes[dim]});
      if (x.dtype() == DType::U8 && taps.size() == 2) {
        x = blend_bytes(x, dim, taps);
        continue;
      }
      Value total;
      for (const Tap& tap : taps) {
        Value term = take_along(x, dim, tap.index);
        if (tap.weight) term = weighted(widen(term), tap, dim);
        total = total ? total + term : term;
      }
      if (total) x = total;
    }
    return x;
  });
  if (floats_only)
    forward.when(
        [](const Signature& call) { return c10::isFloatingType(call["self"].layout.dtype); });
  r.add({(family + "_backward").c_str()}, [=](Call& c) {
    Value grad = c["grad_output"];
    for (int i = 0; i < dims; ++i) {
      const int64_t dim = grad.rank() - dims + i;
      const int64_t size = c.result().sizes[dim];
      const Taps taps = describe(c, {i, dims, size, grad.size(dim)});
      if (taps.empty()) continue;
      Value total = broadcast(like(grad, 0), with_size(grad.shape(), dim, size));
      for (const Tap& tap : taps)
        total = put_along(total, dim, tap.index, weighted(grad, tap, dim), Op::Add);
      grad = total;
    }
    return grad;
  });
}

// Input steps for one output step, in the precision that eager uses.
Value step_size(Call& c, const Axis& axis, DType type) {
  const auto number = [&](auto value) { return constant(c.graph, type, value); };
  if (c.flag("align_corners"))
    return axis.out > 1 ? number(axis.in - 1) / number(axis.out - 1) : number(0);
  const Name name = axis.count == 1 ? "scales"
                                    : std::array{"scales_d", "scales_h",
                                                 "scales_w"}[3 - axis.count + axis.number];
  const double scale = c.has(name) ? c.fixed(name) : 0;
  return scale > 0 ? number(1 / scale) : number(axis.in) / number(axis.out);
}

Value source_position(Call& c, const Axis& axis, DType type) {
  const Value i = iota(c.graph, axis.out).to(type);
  const Value step = step_size(c, axis, type);
  return c.flag("align_corners") ? step * i : fma(step, i + 0.5, -0.5);
}

DType weight_type(Call& c) { return is_float(c.common()) ? widened(c.common()) : DType::F64; }

// Eager has two kernels for nearest resizing, which round differently. One tabulates the indices
// first. The other finds each as it goes: it serves gradients, channels-last inputs of more than
// three channels, and images whose two sides add up to at most 128.
bool eager_tabulates(Call& c, int dims) {
  if (!c.has("self")) return false;
  const trace::Layout& x = c.signature["self"].layout;
  const Dims& out = c.result().sizes;
  if (dims == 1) return true;
  if (dims == 2 && out[2] + out[3] <= 128) return false;
  return x.sizes[1] <= 3 || !is_channels_last(x);
}

// The position whose floor, in fp32, is the pixel that eager picks.
Value nearest_position(Call& c, const Axis& axis, bool centered) {
  const Value i = iota(c.graph, axis.out);
  if (eager_tabulates(c, axis.count)) {
    const DType type = c.common() == DType::F64 ? DType::F64 : DType::F32;
    return centered ? source_position(c, axis, type).to(DType::F64) + 0.5
                    : i.to(type) * step_size(c, axis, type);
  }
  const Value step = step_size(c, axis, DType::F32);
  if (centered) return (i.to(DType::F64) + 0.5) * step.to(DType::F64);
  // These two sizes override the scale that was asked for.
  if (axis.out == axis.in) return i;
  return axis.out == 2 * axis.in ? i >> 1 : i.to(DType::F32) * step;
}

Taps nearest(Call& c, const Axis& axis, bool centered) {
  const Value position = nearest_position(c, axis, centered);
  const Value index = is_float(position.dtype()) ? position.to(DType::F32) : position;
  return {{minimum(index.to(DType::I64), axis.in - 1)}};
}

Taps linear(Call& c, const Axis& axis) {
  if (axis.in == axis.out) return {};
  const Value position = maximum(source_position(c, axis, weight_type(c)), 0);
  const Value left = minimum(position.to(DType::I64), axis.in - 1);
  const Value fraction = clamp(position - left.to(position.dtype()), 0, 1);
  return {{left, 1 - fraction}, {minimum(left + 1, axis.in - 1), fraction}};
}

Taps cubic(Call& c, const Axis& axis) {
  // Between equal sizes eager passes the gradient on as it is, whatever the scale.
  if (c.has("grad_output") && c.sizes("grad_output") == c.result().sizes) return {};
  const Value position = source_position(c, axis, weight_type(c));
  const Value left = minimum(floor(position).to(DType::I64), axis.in - 1);
  const Values weights = cubic_weights(clamp(position - left.to(position.dtype()), 0, 1));
  Taps taps;
  for (int k = 0; k < 4; ++k) taps.push_back({clamp(left + (k - 1), 0, axis.in - 1), weights[k]});
  return taps;
}

// Keys' cubic convolution with a = -0.5, as in Pillow.
Value smooth_cubic(Value x) {
  return where(x < 1, (1.5 * x - 2.5) * x * x + 1,
               where(x < 2, (((x - 5) * x + 8) * x - 4) * -0.5, 0));
}

// As `blend_bytes`, with any number of taps, which are the dimension after `dim`.
Value filter_bytes(Value taps, int64_t dim, Value weights) {
  constexpr int64_t kMostBits = 22;
  const Value largest = reshape(reduce(weights, Op::Max, all_dims(weights)), {});
  const Value scales = (2 << iota(taps.graph(), kMostBits)).to(DType::F64);
  const Value bits = reshape(sum((largest * scales + 0.5 < 0x1p15).to(DType::I32), {0}), {});
  const Value scaled = weights * (1 << bits).to(DType::F64);
  const Value fixed = where(scaled < 0, scaled - 0.5, scaled + 0.5).to(DType::I32);
  const Value total = sum(taps.to(DType::I32) * fixed, {dim + 1}) + (1 << (bits - 1));
  return clamp(total >> bits, 0, 255).to(DType::U8);
}

// A filter that widens with the step, so its taps are a dimension and not a list.
Value antialias(Call& c, Value x, int64_t dim, const Axis& axis, bool is_cubic) {
  const DType type = weight_type(c);
  const Value step = step_size(c, axis, type);
  const Value widening = maximum(step, 1);
  const Value reach = widening * (is_cubic ? 2 : 1);
  const Name scale_name = axis.number == 0 ? "scales_h" : "scales_w";
  const double scale = c.has(scale_name) ? c.fixed(scale_name) : 0;
  const double most_step = c.flag("align_corners") ? (axis.in - 1.0) / std::max(axis.out - 1.0, 1.0)
                           : scale > 0             ? 1 / scale
                                                   : static_cast<double>(axis.in) / axis.out;
  const int64_t count = std::min<int64_t>(
      axis.in, static_cast<int64_t>(std::max(most_step, 1.0) * (is_cubic ? 4 : 2)) + 2);

  const Value center = step * (c.positions(axis.out, dim, x.rank() + 1).to(type) + 0.5);
  const auto rounded = [](Value at) { return (at.to(DType::F64) + 0.5).to(DType::I64); };
  const Value index =
      maximum(rounded(center - reach), 0) + c.positions(count, dim + 1, x.rank() + 1);
  const Value is_inside = index < minimum(rounded(center + reach), axis.in);
  const Value distance = abs((index.to(type) - center + 0.5) * (1 / widening));
  Value weights = where(is_inside, is_cubic ? smooth_cubic(distance) : maximum(1 - distance, 0), 0);
  const Value total = sum(weights, {dim + 1});
  weights = weights / where(eq(total, 0), 1, total);

  Dims follows = range(0, x.rank());
  for (int64_t& follow : follows) follow += follow > dim ? 1 : 0;
  follows[dim] = -1;
  const Dims shape = with_size(x.shape(), dim, axis.out);
  Dims by_tap = shape;
  by_tap.insert(by_tap.begin() + dim + 1, count);
  const Value taps = gather(x, {index}, follows, by_tap);
  if (x.dtype() == DType::U8) return reshape(filter_bytes(taps, dim, weights), shape);
  return reshape(sum(where(is_inside, widen(taps) * weights, 0), {dim + 1}), shape);
}

Value antialiased(Call& c, bool is_cubic) {
  Value x = c.stored("self");
  // In the order of `add_resampler`.
  const bool shrinks = c.result().numel() < x.numel() && x.dtype() != DType::U8;
  for (const int i : shrinks ? std::array{0, 1} : std::array{1, 0}) {
    const Axis axis{i, 2, x.size(2 + i), c.result().sizes[2 + i]};
    if (axis.in != axis.out) x = antialias(c, x, 2 + i, axis, is_cubic);
  }
  return x;
}

// The element of `size` that a padded array has at each position, counted from the first of those.
Value padded_source(Value position, int64_t size, bool reflects) {
  return reflects ? (size - 1) - abs((size - 1) - abs(position)) : clamp(position, 0, size - 1);
}

int64_t padding_before(Call& c, int64_t dim) {
  return c.ints("padding")[2 * (c.result().rank() - 1 - dim)];
}

// One gather for all dimensions, most of whose vectors turn out to be plain loads.
Value pad_from_inside(Call& c, int dims, bool reflects) {
  const Value x = c.stored("self");
  const Dims& shape = c.result().sizes;
  Dims follows = range(0, x.rank());
  Values indices;
  for (int64_t dim = x.rank() - dims; dim < x.rank(); ++dim) {
    const Value position = c.positions(shape[dim], dim, x.rank()) - padding_before(c, dim);
    if (shape[dim] == x.size(dim) && padding_before(c, dim) == 0) continue;
    follows[dim] = -1;
    indices.push_back(padded_source(position, x.size(dim), reflects));
  }
  return gather(x, indices, follows, shape);
}

// The inside is copied, and only the margins are added to it.
Value pad_from_inside_backward(Call& c, int dims, bool reflects) {
  Value grad = c["grad_output"];
  const Dims none(grad.rank(), 0);
  for (int64_t dim = grad.rank() - dims; dim < grad.rank(); ++dim) {
    const int64_t size = c.result().sizes[dim];
    const int64_t padded = grad.size(dim);
    const int64_t before = padding_before(c, dim);
    Value total = pad_or_crop(grad, like(grad, 0), with_size(none, dim, -before),
                              with_size(none, dim, before + size - padded));
    const auto add_margin = [&](int64_t start, int64_t end) {
      if (start >= end) return;
      const Value index =
          padded_source(iota(c.graph, end - start) + (start - before), size, reflects);
      total = put_along(total, dim, index, narrow(grad, dim, start, end - start), Op::Add);
    };
    add_margin(0, std::min(before, padded));
    add_margin(std::max<int64_t>(before + size, 0), padded);
    grad = total;
  }
  return grad;
}

}  // namespace

void add_resampling(Registry& r) {
  // ATen's tables of weights, and its kernel for bytes, are faster than these gathers.
  for (const bool is_cubic : {false, true}) {
    r.add({is_cubic ? "_upsample_bicubic2d_aa" : "_upsample_bilinear2d_aa"}, [=](Call& c) {
       return antialiased(c, is_cubic);
     }).slower_when([](const Signature& /*call*/) { return true; });
  }
  for (const int dims : {1, 2, 3}) {
    const std::string suffix = std::to_string(dims) + "d";
    const auto add = [&](const std::string& stem, const Describe& describe,
                         bool floats_only = false) {
      add_resampler(r, stem + suffix, dims, describe, floats_only);
    };
    add("upsample_nearest", [](Call& c, const Axis& axis) { return nearest(c, axis, false); });
    add("_upsample_nearest_exact",
        [](Call& c, const Axis& axis) { return nearest(c, axis, true); });
    add(std::array{"upsample_linear", "upsample_bilinear", "upsample_trilinear"}[dims - 1], linear);
    if (dims == 2) add("upsample_bicubic", cubic, true);
    for (const bool reflects : {true, false}) {
      const std::string family = (reflects ? "reflection_pad" : "replication_pad") + suffix;
      r.add({family.c_str()}, [=](Call& c) { return pad_from_inside(c, dims, reflects); });
      r.add({(family + "_backward").c_str()},
            [=](Call& c) { return pad_from_inside_backward(c, dims, reflects); });
    }
  }
}

}  // namespace lazuli::lower
