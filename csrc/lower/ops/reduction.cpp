// Reductions and scans.
#include "lower/helpers.h"
#include "lower/moments.h"

namespace lazuli::lower {
namespace {

Dims reduced_dims(Call& c) { return c.dims("dim", length(c.sizes("self"))); }

// Sums and products are computed in the type of their result.
Value as_result(Call& c) { return widen(c.stored("self").to(c.result_type())); }

Value is_extreme(Value x, Value extreme) { return eq(x, extreme) | isnan(x); }

// The extreme along one dimension, and the first position that has it.
Values extreme_and_position(Call& c, Op op) {
  Value x = at_least_1d(c["self"]);
  const int64_t dim = c.has("dim") ? c.dim("dim", x.rank()) : -1;
  const Dims dims = dim < 0 ? all_dims(x) : Dims{dim};
  const int64_t count = count_of(x, dims);
  Value position =
      dim < 0 ? reshape(iota(c.graph, count), x.shape()) : c.positions(count, dim, x.rank());
  if (count < INT32_MAX) position = position.to(DType::I32);
  const Value extreme = reduce(x, op, dims);
  // Some element is the extreme, so the others may stand for the last position.
  return {extreme, reduce(where(is_extreme(x, extreme), position, count - 1), Op::Min, dims)};
}

// The running extreme, and the last position that had it.
Values running_extreme(Call& c, Op op) {
  const Value x = at_least_1d(c["self"]);
  const int64_t dim = c.dim("dim", x.rank());
  const Value extreme = scan(x, op, dim);
  const Value position = where(is_extreme(x, extreme), c.positions(x.size(dim), dim, x.rank()), 0);
  return {extreme, scan(position, Op::Max, dim)};
}

Values variance_and_mean(Call& c, bool root) {
  const Value x = c["self"];
  const Dims dims = reduced_dims(c);
  const auto [center, squares] = moments_in_fp64(x, dims);
  const Value correction =
      c.has("correction") ? c.stored("correction").to(DType::F64) : like(squares, 1);
  const Value variance = squares / maximum(count_of(x, dims) - correction, 0);
  return {root ? sqrt(variance) : variance, center};
}

Value log_sum_exp(Value x, const Dims& dims) {
  Value shift = reduce(x, Op::Max, dims);
  shift = where(isinf(shift), 0, shift);
  return log(sum(exp(x - shift), dims)) + shift;
}

Value norm(Value x, double p, const Dims& dims) {
  if (p == 0) return sum(ne(x, 0).to(x.dtype()), dims);
  if (p == 1 || count_of(x, dims) == 1) return sum(abs(x), dims);
  if (p == 2) return sqrt(sum(square(x), dims));
  if (std::isinf(p)) {
    return p > 0 ? maximum(reduce(abs(x), Op::Max, dims), 0) : reduce(abs(x), Op::Min, dims);
  }
  return pow(sum(pow(abs(x), p), dims), 1 / p);
}

void add_distances(Registry& r) {
  r.add({"linalg_vector_norm", "norm"}, [](Call& c) {
    const double p = c.has("ord") ? c.fixed("ord") : c.has("p") ? c.fixed("p") : 2;
    return norm(c.stored("self").to(widened(c.result_type())), p, reduced_dims(c));
  });
  r.add({"_cdist_forward"}, [](Call& c) {
    const Value a = c["x1"];
    const Value b = c["x2"];
    const Value gaps = unsqueeze(a, a.rank() - 1) - unsqueeze(b, b.rank() - 2);
    return norm(gaps, c.fixed("p"), {gaps.rank() - 1});
  });
  r.add({"_pdist_forward"}, [](Call& c) {
    const Value x = c["self"];
    const int64_t n = x.size(0);
    // Pair k is in the last row i whose first pair, i n - i (i + 1) / 2, is not after k.
    const Value pair = iota(c.graph, c.result().numel());
    const double middle = static_cast<double>(n) - 0.5;
    const Value i = (middle - sqrt(middle * middle - 1 - 2 * pair.to(DType::F64))).to(DType::I64);
    const Value j = pair - i * n + ((i * (i + 1)) >> 1) + i + 1;
    return norm(take_along(x, 0, i) - take_along(x, 0, j), c.fixed("p"), {1});
  });
}

}  // namespace

void add_reduction(Registry& r) {
  r.add({"sum"}, [](Call& c) { return sum(as_result(c), reduced_dims(c)); });
  r.add({"prod"}, [](Call& c) { return reduce(as_result(c), Op::Mul, reduced_dims(c)); });
  r.add({"mean"}, [](Call& c) {
    return mean(c.stored("self").to(widened(c.result_type())), reduced_dims(c));
  });
  r.add({"nansum"}, [](Call& c) {
    const Value x = c["self"];
    return sum(widen(where(isnan(x), 0, x).to(c.result_type())), reduced_dims(c));
  });
  r.add({"count_nonzero"},
        [](Call& c) { return sum(ne(c["self"], 0).to(DType::I64), reduced_dims(c)); });
  for (const auto& [name, op] : {std::pair("any", Op::Max), {"all", Op::Min}}) {
    r.add({name}, [op](Call& c) {
      // Unlike other reductions, these take an empty list to mean no dimension.
      const bool none = c.has("dim") && c.ints("dim").empty();
      return reduce(c.stored("self").to(DType::Bool), op, none ? Dims() : reduced_dims(c));
    });
  }
  for (const auto& [name, op] : {std::pair<std::string, Op>("max", Op::Max), {"min", Op::Min}}) {
    r.add({("a" + name).c_str()}, [op](Call& c) { return reduce(c["self"], op, reduced_dims(c)); });
    r.add({("arg" + name).c_str()}, [op](Call& c) { return extreme_and_position(c, op)[1]; });
    r.add({name.c_str()}, [op](Call& c) {
      return c.has("dim") ? extreme_and_position(c, op)
                          : Values{reduce(c["self"], op, reduced_dims(c))};
    });
    r.add({("cum" + name).c_str()}, [op](Call& c) { return running_extreme(c, op); });
  }
  r.add({"aminmax"}, [](Call& c) {
    return Values{reduce(c["self"], Op::Min, reduced_dims(c)),
                  reduce(c["self"], Op::Max, reduced_dims(c))};
  });
  r.add({"var", "var_mean"}, [](Call& c) { return variance_and_mean(c, false); });
  r.add({"std", "std_mean"}, [](Call& c) { return variance_and_mean(c, true); });
  floating(r, {"logsumexp"}, [](Call& c) { return log_sum_exp(c["self"], reduced_dims(c)); });
  for (const auto& [name, op] : {std::pair("cumsum", Op::Add), {"cumprod", Op::Mul}}) {
    r.add({name}, [op](Call& c) {
      Value x = at_least_1d(as_result(c));
      if (c.result_type() == DType::F32) x = x.to(DType::F64);  // As eager accumulates.
      return scan(x, op, c.dim("dim", x.rank()));
    });
  }
  r.add({"trace"}, [](Call& c) {
    const Value x = as_result(c);
    return sum(gather(x, {}, {0, 0}, {std::min(x.size(0), x.size(1))}), {0});
  });
  add_distances(r);
}

}  // namespace lazuli::lower
