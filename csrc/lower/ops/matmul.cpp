// Matrix and vector products.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

// [batch..., m, k] by [batch..., k, n]
Value matmul(Value a, Value b) {
  const int batch = a.rank() - 2;
  if (is_float(a.dtype())) return dot(a, b, batch, 1);
  const Value terms = unsqueeze(a, batch + 2) * unsqueeze(b, batch);
  return reshape(sum(terms, {batch + 1}), with_size(a.shape(), batch + 1, b.size(-1)));
}

// The same, as true as the program has asked for.
Value matmul(Call& c, Value a, Value b) {
  const bool is_loose =
      c.signature.allows_tf32 && !c.is_off_host && a.rank() == 2 && a.dtype() == DType::F32;
  return is_loose && a.size(1) > 0 ? loose_dot(a, b) : matmul(a, b);
}

Value matrix_by_vector(Value matrix, Value vector) {
  return flatten(matmul(matrix, unsqueeze(vector, 1)));
}

// beta * self + alpha * product. With a beta of 0, not even a NaN in `self` comes through.
Value accumulate(Call& c, Value product) {
  const auto as_product = [&](Name name) { return c.stored(name).to(product.dtype()); };
  if (!c.is_one("alpha")) product = product * as_product("alpha");
  if (c.is_one("beta")) return as_product("self") + product;
  const Value beta = as_product("beta");
  return where(eq(beta, 0), product, beta * as_product("self") + product);
}

}  // namespace

void add_matmul(Registry& r) {
  r.add({"mm", "bmm"}, [](Call& c) { return matmul(c, c.stored("self"), c.stored("mat2")); });
  r.add({"mv"}, [](Call& c) { return matrix_by_vector(c.stored("self"), c.stored("vec")); });
  r.add({"dot"}, [](Call& c) { return sum(c["self"] * c["tensor"], {0}); });
  r.add({"vdot"}, [](Call& c) { return sum(c["self"] * c["other"], {0}); });
  r.add({"addmm"},
        [](Call& c) { return accumulate(c, matmul(c, c.stored("mat1"), c.stored("mat2"))); });
  r.add({"baddbmm"},
        [](Call& c) { return accumulate(c, matmul(c.stored("batch1"), c.stored("batch2"))); });
  r.add({"addmv"},
        [](Call& c) { return accumulate(c, matrix_by_vector(c.stored("mat"), c.stored("vec"))); });
  r.add({"addr"}, [](Call& c) { return accumulate(c, unsqueeze(c["vec1"], 1) * c["vec2"]); });
  r.add({"addbmm"}, [](Call& c) {
    const Value products = matmul(c.stored("batch1"), c.stored("batch2"));
    return accumulate(c, reshape(sum(products, {0}), c.result().sizes));
  });
  r.add({"linalg_cross"}, [](Call& c) {
    const int64_t dim = c.dim("dim", c.result().rank());
    const auto turned = [&](Name name, int64_t by) {
      return concat({narrow(c[name], dim, by, 3 - by), narrow(c[name], dim, 0, by)}, dim);
    };
    return turned("self", 1) * turned("other", 2) - turned("self", 2) * turned("other", 1);
  });
}

}  // namespace lazuli::lower
