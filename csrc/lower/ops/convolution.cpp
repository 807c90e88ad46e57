// Convolutions, transposed convolutions and their gradients, all from one forward primitive.
#include "lower/helpers.h"
#include "lower/integer_convolution.h"

namespace lazuli::lower {
namespace {

using ir::Sliding;

Dims spatial(const Dims& shape, int skipped) { return {shape.begin() + skipped, shape.end()}; }

// Splits a dimension into [group, within the group].
Value grouped(Value x, int64_t dim, int64_t groups) {
  Dims shape = with_size(x.shape(), dim, x.size(dim) / groups);
  shape.insert(shape.begin() + dim, groups);
  return reshape(x, shape);
}

// The positions i = q * stride + phase of an input's gradient all meet the same taps of the filter,
// so each phase is an ordinary convolution of `grad`, with no multiplications by zero.
Value gradient_phase(Value grad, Value filter, const Dims& phase, const Dims& counts,
                     const Sliding& forward) {
  const int dims = length(counts);
  const Value nothing = broadcast(constant(grad.graph(), widened(grad.dtype()), 0),
                                  joined({grad.size(0), grad.size(1), filter.size(1)}, counts));
  Sliding sliding{Dims(dims, 1), {}, {}};
  for (int i = 0; i < dims; ++i) {
    const int64_t stride = forward.strides[i];
    const int64_t dilation = forward.dilations[i];
    const int64_t reach = phase[i] + forward.before[i];
    int64_t last = filter.size(3 + i) - 1;
    while (last >= 0 && (reach - last * dilation) % stride != 0) --last;
    if (last < 0) return nothing;
    const int64_t spacing = stride / std::gcd(stride, dilation);
    filter = narrow(filter, 3 + i, last, last / spacing + 1, -spacing);
    const int64_t first = (reach - last * dilation) / stride;
    if (first >= grad.size(3 + i)) return nothing;
    if (first > 0) grad = narrow(grad, 3 + i, first, grad.size(3 + i) - first);
    sliding.dilations.push_back(dilation / std::gcd(stride, dilation));
    sliding.before.push_back(std::max<int64_t>(-first, 0));
  }
  return conv(grad, filter, counts, sliding);
}

// `phases` is [n, group, channel, positions..., phases...].
Value interleaved(Value phases, const Dims& starts, const Dims& sizes) {
  const int dims = length(sizes);
  const Dims leading{phases.size(0), phases.size(1), phases.size(2)};
  Dims order{0, 1, 2};
  Dims padded = leading;
  for (int i = 0; i < dims; ++i) {
    order.append({3 + i, 3 + dims + i});
    padded.push_back(phases.size(3 + i) * phases.size(3 + dims + i));
  }
  Box box = Box::whole(joined(leading, sizes));
  box.starts = joined({0, 0, 0}, starts);
  return slice(reshape(permute(phases, order), padded), box);
}

// If the stride divides the filter, and the padding is cut off afterwards, all phases read the same
// windows. They are then the output channels of one convolution.
Value gradient_phases_at_once(Value grad, Value filter, const Dims& sizes, const Sliding& forward) {
  const int dims = length(sizes);
  Dims split{filter.size(0), filter.size(1), filter.size(2)};
  Dims phase_dims, tap_dims, taps, counts;
  Sliding sliding{Dims(dims, 1), Dims(dims, 1), {}};
  for (int i = 0; i < dims; ++i) {
    taps.push_back(filter.size(3 + i) / forward.strides[i]);
    split.append({taps[i], forward.strides[i]});
    tap_dims.push_back(3 + 2 * i);
    phase_dims.push_back(4 + 2 * i);
    counts.push_back(ceil_div(forward.before[i] + sizes[i], forward.strides[i]));
    sliding.before.push_back(taps[i] - 1);
  }
  filter = reshape(filter, split);
  for (const int64_t dim : tap_dims) filter = flip(filter, dim);
  filter = reshape(permute(filter, joined(joined({0}, phase_dims), Dims{1, 2}, tap_dims)),
                   joined({split[0], product(forward.strides) * split[1], split[2]}, taps));
  const Value phases =
      reshape(conv(grad, filter, counts, sliding),
              joined(joined({grad.size(0), split[0]}, forward.strides), Dims{split[1]}, counts));
  return interleaved(
      permute(phases, joined({0, 1}, range(2 + dims, 3 + 2 * dims), range(2, 2 + dims))),
      forward.before, sizes);
}

Value input_gradient(Value grad, Value filter, const Dims& sizes, const Sliding& forward) {
  // With fewer channels, a phase on its own leaves most of a vector empty.
  constexpr int64_t kChannelsOfAFullVector = 16;
  const int dims = length(sizes);
  filter = move_dim(filter, 2, 1);
  bool divides = product(forward.strides) > 1 && product(forward.dilations) == 1;
  for (int i = 0; i < dims; ++i) divides &= filter.size(3 + i) % forward.strides[i] == 0;
  if (divides && filter.size(1) < kChannelsOfAFullVector && filter.size(2) > 1)
    return gradient_phases_at_once(grad, filter, sizes, forward);
  Dims counts;
  for (int i = 0; i < dims; ++i) counts.push_back(ceil_div(sizes[i], forward.strides[i]));
  Values phases;
  const Dims places = row_major_strides(forward.strides);
  for (int64_t k = 0; k < product(forward.strides); ++k) {
    Dims phase;
    for (int i = 0; i < dims; ++i) phase.push_back(k / places[i] % forward.strides[i]);
    phases.push_back(unsqueeze(gradient_phase(grad, filter, phase, counts, forward), 3 + dims));
  }
  const Dims leading{grad.size(0), grad.size(1), filter.size(1)};
  return interleaved(reshape(concat(phases, 3 + dims), joined(leading, counts, forward.strides)),
                     Dims(dims, 0), sizes);
}

struct Convolution {
  explicit Convolution(Call& c)
      : groups(c.integer("groups")),
        is_transposed(c.flag("transposed")),
        is_off_host(c.is_off_host),
        x(grouped(c.stored("input"), 1, groups)),
        filter(grouped(c.stored("weight"), 0, groups)) {
    const int dims = x.rank() - 3;
    sliding = {c.ints("stride", dims), c.ints("dilation", dims), c.ints("padding", dims)};
  }

  // A transposed convolution is the gradient of a plain one, and the other way round.
  [[nodiscard]] Value apply(Value to, const Dims& shape, bool backwards) const {
    const Dims sizes = spatial(shape, 2);
    if (filter.numel() == 0) return broadcast(like(widen(to), 0), shape);
    Value y;
    if (!is_float(to.dtype())) {
      // Exact for as long as the sums stay below 2^53.
      Convolution wide = *this;
      wide.filter = filter.to(DType::F64);
      y = wide.apply(to.to(DType::F64), shape, backwards).to(DType::I64).to(to.dtype());
    } else if (backwards && is_off_host) {
      y = conv_input_grad(to, filter, sizes, sliding);
    } else {
      y = backwards ? input_gradient(to, filter, sizes, sliding) : conv(to, filter, sizes, sliding);
    }
    return reshape(y, shape);
  }

  int64_t groups;
  bool is_transposed, is_off_host;
  Value x, filter;
  Sliding sliding;
};

}  // namespace

void add_convolution(Registry& r) {
  r.add({"convolution", "_convolution"}, [](Call& c) {
    const Convolution op(c);
    Value y;
    if (!op.is_transposed && !op.is_off_host) {
      y = convolve_dequantized(c.stored("input"), c.stored("weight"), op.sliding,
                               spatial(c.result().sizes, 2), op.groups);
    }
    if (!y) y = op.apply(op.x, c.result().sizes, op.is_transposed);
    return c.has("bias") ? y + along(c.stored("bias").to(y.dtype()), 1, y.rank()) : y;
  });

  r.add({"convolution_backward"}, [](Call& c) {
    const Convolution op(c);
    const Value flat_grad = c.stored("grad_output");
    const Value grad = grouped(flat_grad, 1, op.groups);
    Values grads(3);
    // The filter's gradient comes second: an update fused into it must wait for this read of the
    // filter.
    if (c.wants(0)) grads[0] = op.apply(grad, c.sizes("input"), !op.is_transposed);
    if (c.wants(1)) {
      const Dims kernel = spatial(op.filter.shape(), 3);
      grads[1] = op.is_transposed ? conv_filter_grad(grad, op.x, kernel, op.sliding)
                                  : conv_filter_grad(op.x, grad, kernel, op.sliding);
    }
    if (c.wants(2)) grads[2] = sum(widen(flat_grad), joined({0}, range(2, flat_grad.rank())));
    return grads;
  });
}

}  // namespace lazuli::lower
