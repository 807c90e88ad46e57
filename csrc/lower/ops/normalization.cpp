// Softmax and the normalization layers, with their gradients.
#include "lower/affine.h"
#include "lower/helpers.h"
#include "lower/layouts.h"
#include "lower/moments.h"

namespace lazuli::lower {
namespace {

struct Statistics {
  Value center, variance, inverse_deviation;
};

// `measure` is in the precision that eager uses for the layer.
Statistics statistics(Call& c, Value x, const Dims& dims, Value eps,
                      decltype(&moments) measure = moments) {
  const auto [center, squares] = (c.is_off_host ? moments_in_one_pass : measure)(x, dims);
  const Value variance = squares / count_of(x, dims);
  const Value inverse_deviation = rsqrt(variance + eps.to(variance.dtype()));
  return {center.to(x.dtype()), variance.to(x.dtype()), inverse_deviation.to(x.dtype())};
}

// The gradient through (x - mean) / deviation, given the one after it.
Value through_normalization(Value grad, Value normalized, Value inverse_deviation,
                            const Dims& dims) {
  const Value center = mean(grad, dims);
  const Value slope = mean(grad * normalized, dims);
  return (grad - center - normalized * slope) * inverse_deviation;
}

Dims kept_shape(Dims shape, const Dims& dims) {
  for (const int64_t dim : dims) shape[dim] = 1;
  return shape;
}

// The argument in this shape, or `otherwise` if it is absent.
Value shaped(Call& c, Name name, const Dims& shape, double otherwise = 0) {
  return c.has(name) && product(c.sizes(name)) > 0 ? reshape(c.wide(name), shape)
                                                   : c.number(otherwise);
}

Dims all_but(int rank, int64_t dim) { return joined(range(0, dim), range(dim + 1, rank)); }

void add_softmax(Registry& r) {
  const auto over_dim = [&](const char* family, Name operand,
                            Value (*build)(Call&, Value, const Dims&)) {
    r.add({family}, [=](Call& c) {
      if (c.has("dtype")) c.set_common(c.result_type());
      const Value x = at_least_1d(c[operand]);
      return build(c, x, {c.dim("dim", x.rank())});
    });
  };
  over_dim("_softmax", "self",
           [](Call&, Value x, const Dims& dim) { return softmax(x, dim[0], false); });
  over_dim("_safe_softmax", "self",
           [](Call&, Value x, const Dims& dim) { return softmax(x, dim[0], true); });
  over_dim("_log_softmax", "self", [](Call&, Value x, const Dims& dim) {
    const Value shifted = x - reduce(x, Op::Max, dim);
    return shifted - log(sum(exp(shifted), dim));
  });
  over_dim("_softmax_backward_data", "grad_output", [](Call& c, Value grad, const Dims& dim) {
    return softmax_grad(grad, at_least_1d(c["output"]), dim[0]);
  });
  over_dim("_log_softmax_backward_data", "grad_output", [](Call& c, Value grad, const Dims& dim) {
    const Value total = sum(grad, dim);
    return grad - exp(c["output"]) * total;
  });
}

void add_layer_norm(Registry& r) {
  const auto row_dims = [](Call& c) {
    const int rank = length(c.sizes("input"));
    return range(rank - length(c.ints("normalized_shape")), rank);
  };
  r.add({"native_layer_norm"}, [=](Call& c) {
    const Value x = c["input"];
    const Statistics m = statistics(c, x, row_dims(c), c.wide("eps"));
    Value y = (x - m.center) * m.inverse_deviation;
    if (c.has("weight")) y = y * c["weight"];
    if (c.has("bias")) y = y + c["bias"];
    return Values{y, x.numel() == 0 ? c.number(0) : m.center, m.inverse_deviation};
  });
  r.add({"native_layer_norm_backward"}, [=](Call& c) {
    const Value x = c["input"];
    const Value grad = c["grad_out"];
    const Dims dims = row_dims(c);
    const Dims rows = range(0, dims[0]);
    const Dims kept = kept_shape(x.shape(), dims);
    const Value inverse_deviation = shaped(c, "rstd", kept);
    const Value normalized = (x - shaped(c, "mean", kept)) * inverse_deviation;
    const Value scaled = c.has("weight") ? grad * c["weight"] : grad;
    return Values{through_normalization(scaled, normalized, inverse_deviation, dims),
                  sum(grad * normalized, rows), sum(grad, rows)};
  });
}

void add_group_norm(Registry& r) {
  // As [batch, group, channel within it, position].
  const auto by_group = [](Call& c, Name name) {
    const int64_t groups = c.integer("group");
    return reshape(c[name], {c.integer("N"), groups, c.integer("C") / groups, c.integer("HxW")});
  };
  r.add({"native_group_norm"}, [=](Call& c) {
    const Value x = by_group(c, "input");
    const Statistics m = statistics(c, x, {2, 3}, c.wide("eps"));
    const Dims channels = kept_shape(x.shape(), {0, 3});
    const Value scale = m.inverse_deviation * shaped(c, "weight", channels, 1);
    return Values{fma(x - m.center, scale, shaped(c, "bias", channels)), m.center,
                  m.inverse_deviation};
  });
  r.add({"native_group_norm_backward"}, [=](Call& c) {
    const Value x = by_group(c, "input");
    const Value grad = by_group(c, "grad_out");
    const Dims kept = kept_shape(x.shape(), {2, 3});
    const Value inverse_deviation = shaped(c, "rstd", kept);
    const Value normalized = (x - shaped(c, "mean", kept)) * inverse_deviation;
    const Value scaled = grad * shaped(c, "weight", kept_shape(x.shape(), {0, 3}), 1);
    return Values{through_normalization(scaled, normalized, inverse_deviation, {2, 3}),
                  sum(grad * normalized, {0, 3}), sum(grad, {0, 3})};
  });
}

Values batch_norm(Call& c) {
  const Value x = c["input"];
  const Dims dims = all_but(x.rank(), 1);
  const Dims channels = kept_shape(x.shape(), dims);
  const std::string& family = c.signature.op->family;
  Statistics m;
  Values running(2);
  const bool training = c.flag("training") || family.starts_with("_batch_norm_with_update");
  if (training) {
    m = statistics(c, x, dims, c.stored("eps"), moments_in_fp64);
    const auto count = static_cast<double>(count_of(x, dims));
    const Value momentum = c.wide("momentum");
    const std::array<std::pair<Name, Value>, 2> updates{
        {{"running_mean", m.center}, {"running_var", m.variance * (count / (count - 1))}}};
    for (int i = 0; i < 2; ++i) {
      const auto [name, now] = updates[i];
      if (!c.has(name)) continue;
      running[i] = momentum * now + (1 - momentum) * shaped(c, name, channels);
      if (c.signature[name].written) c.write(c.signature[name], running[i]);
    }
  } else {
    running = {shaped(c, "running_mean", channels), shaped(c, "running_var", channels)};
    m = {running[0], running[1], rsqrt(running[1] + c.wide("eps"))};
  }
  const Value scale = m.inverse_deviation * shaped(c, "weight", channels, 1);
  const Value bias = shaped(c, "bias", channels);
  // One multiply-add an element suits a convolution's epilogue, but an offset then costs digits.
  // Eager pays that price for the same layouts.
  const trace::Layout& input = c.signature["input"].layout;
  const bool folds =
      !training && (is_row_major(input) || (x.rank() > 3 && is_channels_last(input)));
  const Value y = folds ? Affine::of(x).then(scale, bias - m.center * scale).value()
                        : fma(x - m.center, scale, bias);
  Values results{y, m.center, m.inverse_deviation};
  if (family.starts_with("_batch_norm_")) results.emplace_back();  // An empty workspace.
  results.append(running);
  return results;
}

Values batch_norm_backward(Call& c) {
  const Value x = c["input"];
  const Value grad = c["grad_out"];
  const Dims dims = all_but(x.rank(), 1);
  const Dims channels = kept_shape(x.shape(), dims);
  const bool training = c.flag("train");
  const Value center = shaped(c, training ? "save_mean" : "running_mean", channels);
  const Value inverse_deviation = training
                                      ? shaped(c, "save_invstd", channels)
                                      : rsqrt(shaped(c, "running_var", channels) + c.wide("eps"));
  const Value total = sum(grad, dims);
  const Value weight_grad = sum(grad * (x - center), dims) * inverse_deviation;
  const Value scale = inverse_deviation * shaped(c, "weight", channels, 1);
  if (!training) return {grad * scale, weight_grad, total};
  const int64_t count = count_of(x, dims);
  const Value drift = total / count;
  const Value slope = weight_grad * inverse_deviation / count;
  return {(grad - drift - (x - center) * slope) * scale, weight_grad, total};
}

void add_weight_norm(Registry& r) {
  r.add({"_weight_norm_interface"}, [](Call& c) {
    const Value v = c["v"];
    const Value norm = sqrt(sum(square(v), all_but(v.rank(), c.dim("dim", v.rank()))));
    return Values{v * (reshape(c["g"], norm.shape()) / norm), norm};
  });
  r.add({"_weight_norm_interface_backward"}, [](Call& c) {
    const Value v = c["saved_v"];
    const Value along_v = sum(c["grad_w"] * v, all_but(v.rank(), c.dim("dim", v.rank())));
    const Value norm = reshape(c["saved_norms"], along_v.shape());
    const Value scale = reshape(c["saved_g"], along_v.shape()) / norm;
    return Values{scale * (c["grad_w"] - v * (along_v / square(norm))), along_v / norm};
  });
}

}  // namespace

void add_normalization(Registry& r) {
  add_softmax(r);
  add_layer_norm(r);
  add_group_norm(r);
  add_weight_norm(r);
  r.add({"native_batch_norm", "_native_batch_norm_legit", "_native_batch_norm_legit_no_training",
         "_native_batch_norm_legit_functional", "_batch_norm_with_update",
         "_batch_norm_with_update_functional", "_batch_norm_no_update"},
        batch_norm);
  r.add({"native_batch_norm_backward"}, batch_norm_backward);
}

}  // namespace lazuli::lower
