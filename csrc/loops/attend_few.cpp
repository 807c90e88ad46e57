// Attention for few queries, as in decoding. One kernel reads keys and values where they lie, each
// once for all the queries that share it, and only within each query's range.
#include <cmath>
#include <utility>

#include "ir/attention.h"
#include "ir/shaping.h"
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

// In memory, with one axis for each dimension, and the last of them dense.
void lay_out_rows(Builder& b, Expr& e) {
  b.realize_whole(e);
  if (e.shape.back() > 1 && e.dim_strides().back() != 1) b.copy(e, range(0, e.rank()));
}

// `dims` has the kernel's axis for each dimension but the last.
Access along_axes(const Expr& e, DimsRef dims, int axes) {
  Access access = e.accesses[0];
  access.strides.assign(axes, 0);
  const Dims strides = e.dim_strides();
  for (int i = 0; i < length(dims); ++i) access.strides[dims[i]] = e.shape[i] > 1 ? strides[i] : 0;
  return access;
}

Expr replaced(Builder& b, const Expr& x, double special, double by) {
  const auto number = [](double value) {
    return Expr::scalar_number(DType::F32, ir::to_word(value));
  };
  return b.compute(Op::Select, DType::F32, b.compute(Op::Eq, DType::Bool, x, number(special)),
                   number(by), x);
}

// Gives the sums, the peak and the total of all parts, which are their first dimension.
void join_parts(Builder& b, std::array<Expr, 3>& results) {
  auto& [sums, peak, total] = results;
  const auto over_parts = [&](Expr x, Op combine) {
    const Dims shape = ir::with_size(x.shape, 0, 1);
    return reduce(b, std::move(x), combine, shape);
  };
  const Expr own = std::exchange(peak, over_parts(peak, Op::Max));
  Expr fade = b.compute(Op::Exp, DType::F32,
                        b.compute(Op::Sub, DType::F32, own, replaced(b, peak, -INFINITY, 0)));
  b.realize(fade);
  for (Expr* e : {&sums, &total})
    *e = over_parts(b.compute(Op::Mul, DType::F32, *e, fade), Op::Add);
}

}  // namespace

std::array<Expr, 3> attend_few(Builder& b, const ir::Node& node, std::span<Expr> operands) {
  auto a = ir::Attention<Expr>::of(node, [&](int i) { return std::move(operands[i]); });
  const auto is_given = [](const Expr& e) { return !e.code.empty(); };
  const int rank = a.query.rank();
  const Dims queries(a.query.shape.begin(), a.query.shape.end() - 1);
  const int64_t stored = a.key.shape[rank - 3];
  const int64_t keys = is_given(a.slots) ? a.slots.shape.back() : stored;

  // The axes are the parts of the keys, and then the dimensions that count the queries.
  Nest nest{joined({1}, queries), Roles(rank, kOuter)};
  const auto add = [&](Expr& e, int own_dims, int64_t last) {
    if (!is_given(e)) return nest.accesses.push_back({.strides = Dims(rank, 0)});
    if (e.rank() < own_dims + 1) b.reshape(e, joined(Dims(own_dims + 1 - e.rank(), 1), e.shape));
    b.broadcast(e, ir::with_size(e.shape, own_dims, last));
    lay_out_rows(b, e);
    nest.accesses.push_back(along_axes(e, range(1, own_dims + 1), rank));
  };
  const auto add_by_key = [&](Expr& e) {
    lay_out_rows(b, e);
    nest.accesses.push_back(along_axes(e, range(1, rank - 2), rank));
    return e.dim_strides()[rank - 3] * size_of(e.dtype());
  };
  FewQueries work{.keys = keys, .stored = stored};
  work.width = a.key.shape.back();
  work.value_width = a.value.shape.back();
  work.key_step = add_by_key(a.key);
  work.value_step = add_by_key(a.value);
  add(a.slots, rank - 3, keys);
  add(a.first, rank - 1, 1);
  add(a.end, rank - 1, 1);

  // The kernel's columns share all of the above.
  int column = -1;
  for (int axis = 1; axis < rank; ++axis) {
    const auto moves = [&](const Access& access) { return access.strides[axis] != 0; };
    if (std::ranges::none_of(nest.accesses, moves) &&
        (column < 0 || nest.extents[axis] > nest.extents[column]))
      column = axis;
  }
  const int64_t columns = column < 0 ? 1 : nest.extents[column];
  work.tile = static_cast<int>(ceil_div(columns, ceil_div(columns, b.target.few_rows())));
  work.parts = nest.extents[0] = parts_of_keys(nest.points() / columns, keys, b.target);

  a.query.convert(DType::F32);
  add(a.query, rank - 1, work.width);
  add(a.scale, rank - 1, 1);
  add(a.bias, rank - 1, keys);
  nest.accesses.push_back({.strides = ir::with_size(Dims(rank, 0), 0, 1)});
  std::array<Expr, 3> results;
  for (int i = 0; i < length(results); ++i) {
    const Dims shape = joined(nest.extents, Dims{i == 0 ? work.value_width : 1});
    results[i] = b.allocate(DType::F32, shape, range(0, rank + 1));
    nest.accesses.push_back(along_axes(results[i], range(0, rank), rank));
    nest.accesses.back().written = true;
  }
  if (column < 0) nest.insert_axis(column = rank, 1, kOuter);
  nest.reorder_axes(joined(range(0, column), range(column + 1, nest.axes()), Dims{column}));
  b.emit({.kind = Statement::Attend,
          .ordered = true,
          .nest = std::move(nest),
          .attention = std::make_unique<FewQueries>(work)});

  if (work.parts > 1) join_parts(b, results);
  for (Expr& e : results) b.reshape(e, Dims(e.shape.begin() + 1, e.shape.end()));
  auto& [output, peak, total] = results;
  peak = replaced(b, peak, -INFINITY, 0);
  if (a.safe_softmax) total = replaced(b, total, 0, 1);
  output = b.compute(Op::Div, DType::F32, output, total);
  output.convert(node.dtype);
  return results;
}

}  // namespace lazuli::loops
