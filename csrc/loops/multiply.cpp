// Turns a matmul, or the windows of a convolution, into a GEMM statement.
#include "base/error.h"
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

// The points along which only `moving` changes.
int64_t own_extent(const Nest& nest, int end, const Access& moving, const Access& still) {
  int64_t count = 1;
  for (int axis = 0; axis < end; ++axis) {
    if (moving.strides[axis] != 0 && still.strides[axis] == 0) count *= nest.extents[axis];
  }
  return count;
}

// Gives the axes roles by what moves along them, whatever dimension they came from: a batch that
// shares its right operand is just more rows. Returns the order that a GEMM wants them in.
Dims classify(Nest& nest, int free_axes, bool first_is_batch) {
  const Dims& a = nest.accesses[0].strides;
  const Dims& b = nest.accesses[1].strides;
  int64_t wanted_stride = 0;
  for (int axis = free_axes - 1; axis >= 0; --axis) {
    nest.roles[axis] = b[axis] == 0 ? kRow : kBatch;
    if (a[axis] == 0 && b[axis] != 0 && (wanted_stride == 0 || b[axis] == wanted_stride)) {
      nest.roles[axis] = kColumn;
      wanted_stride = b[axis] * nest.extents[axis];
    }
    if (first_is_batch && axis == 0) nest.roles[axis] = kBatch;
  }
  std::fill(nest.roles.begin() + free_axes, nest.roles.end(), kDepth);
  Dims order = range(0, nest.axes());
  std::ranges::sort(order, [&](int64_t i, int64_t j) {
    if (nest.roles[i] != nest.roles[j]) return nest.roles[i].kind < nest.roles[j].kind;
    const bool by_stride = nest.roles[i] == kDepth && std::abs(a[i]) != std::abs(a[j]);
    return by_stride ? std::abs(a[i]) > std::abs(a[j]) : i < j;
  });
  return order;
}

bool lies_in_pairs(const Expr& e, int dim) {
  if (e.dtype() != DType::BF16 || e.shape[dim] % 2 != 0) return false;
  const Access& access = e.accesses[0];
  const int64_t axis = e.axes_of(dim).back();
  return access.strides[axis] == 1 && e.extents[axis] % 2 == 0 && e.extents[axis] >= 4 &&
         access.offset % 2 == 0 && access.moves.empty() &&
         std::ranges::count_if(access.strides, [](int64_t stride) { return stride % 2 != 0; }) <= 1;
}

// Where it pays, copies an operand that lies across the sum, and pads an awkward depth.
void lay_along_the_sum(Builder& b, Expr& left, Expr& right, int batch_dims, int summed_dims) {
  // The copy of a convolution's windows is many times larger than its input.
  constexpr int64_t kMostCopied = 32 << 20;
  constexpr int64_t kMatrixPairs = 2 * int64_t{Target::kMatrixSide};
  const int n_begin = batch_dims + summed_dims;
  const int64_t depth = left.shape.back();
  const int64_t rows =
      product(DimsRef(left.shape).first(left.rank() - summed_dims).subspan(batch_dims));
  const int64_t columns = product(DimsRef(right.shape).subspan(n_begin));
  const int64_t padded =
      round_up(depth, b.target.has_matrices && depth % 8 != 0 ? kMatrixPairs : 2);
  const bool keeps_left = padded == depth && lies_in_pairs(left, left.rank() - 1);
  const bool keeps_right = padded == depth && lies_in_pairs(right, n_begin - 1) &&
                           !contains(right.accesses[0].strides, 0);
  if (!keeps_left && left.points() > std::max(kMostCopied, b.variable_of(left).bytes)) return;
  if (!pays_to_pair({1, rows, depth, columns}, !keeps_left, !keeps_right, b.is_weight(right),
                    b.target))
    return;
  const auto lay_out = [&](Expr& e, int dim, const Dims& order) {
    if (padded == depth) return b.copy(e, order);
    Dims shape = e.shape;
    shape[dim] = padded;
    const Dims before(e.rank(), 0);
    e = pad(b, std::move(e), Expr::scalar_number(DType::BF16, 0), before, shape, order);
  };
  if (!keeps_left) lay_out(left, left.rank() - 1, range(0, left.rank()));
  if (!keeps_right) {
    lay_out(right, n_begin - 1,
            joined(range(0, batch_dims), range(n_begin, right.rank()), range(batch_dims, n_begin)));
  }
}

// Where the processor multiplies two adjacent bf16 at once, and both operands lie so along their
// last summed dimension, each pair passes for one 32-bit element.
bool pair_up(Expr& left, Expr& right, int right_dim) {
  if (!lies_in_pairs(left, left.rank() - 1) || !lies_in_pairs(right, right_dim) ||
      contains(right.accesses[0].strides, 0)) {
    return false;
  }
  const std::array<std::pair<Expr*, int>, 2> operands{
      {{&left, left.rank() - 1}, {&right, right_dim}}};
  for (const auto& [e, dim] : operands) {
    Access& access = e->accesses[0];
    for (int64_t& stride : access.strides) stride = stride == 1 ? 1 : stride / 2;
    access.offset /= 2;
    access.dtype = e->code[0].dtype = DType::F32;
    e->extents[e->axes_of(dim).back()] /= 2;
    e->shape[dim] /= 2;
  }
  return true;
}

// Packing and calling a tile cost more than all the arithmetic of such a matrix.
bool is_many_tiny_products(int64_t batches, int64_t m, int64_t n, int64_t depth) {
  constexpr int64_t kFewestBatches = 256;
  constexpr int64_t kLongestSide = 8;
  // One long product, as of points with a rotation, packs little, and so pays for shorter sides.
  constexpr int64_t kFewestPoints = 4096;
  constexpr int64_t kMostCoordinates = 4;
  const auto [narrow, wide] = std::minmax(m, n);
  return (batches >= kFewestBatches && std::max(wide, depth) <= kLongestSide) ||
         (wide >= kFewestPoints && std::max(narrow, depth) <= kMostCoordinates);
}

Expr multiply_and_sum(Builder& b, std::array<Expr, 2> operands, const Dims& shape,
                      int summed_dims) {
  const DType dtype = widened(operands[is_float(operands[0].dtype()) ? 0 : 1].dtype());
  for (Expr& operand : operands) operand.convert(dtype);
  Expr sums =
      reduce(b, b.apply(Op::Mul, dtype, operands), Op::Add, joined(shape, Dims(summed_dims, 1)));
  b.reshape(sums, shape);
  return sums;
}

// Floats that were small integers are multiplied from those, which the tiles widen.
void undo_widening(Expr& e) {
  const bool only_converts = std::all_of(e.code.begin() + 1, e.code.end(), [](const Instr& instr) {
    return instr.kind == Instr::Scalar && instr.op == Op::Convert && is_float(instr.dtype);
  });
  const Instr& first = e.code[0];
  if (only_converts && first.kind == Instr::Load && first.operands[0] < 0 &&
      (first.dtype == DType::I8 || first.dtype == DType::U8)) {
    e.yield(0);
  }
}

// Whether a matrix is picked by an index, or computed from integers as a quantized one is.
bool is_cheaper_unstored(const Expr& e) {
  return std::ranges::any_of(e.accesses, [&](const Access& access) {
    return access.indirect || (!e.is_stored() && access.is_memory() && !is_float(access.dtype) &&
                               2 * e.reach(access) >= e.points());
  });
}

// Gives both operands the dimensions [batch..., m..., n..., k...], and returns all but the k.
Dims interleave(Builder& b, Expr& left, Expr& right, int batch_dims, int summed_dims) {
  const int n_begin = batch_dims + summed_dims;
  const Dims depth(left.shape.end() - summed_dims, left.shape.end());
  const Dims rows(left.shape.begin(), left.shape.end() - summed_dims);
  const Dims columns(right.shape.begin() + n_begin, right.shape.end());
  right.permute(
      joined(range(0, batch_dims), range(n_begin, right.rank()), range(batch_dims, n_begin)));
  Dims right_shape = right.shape;
  right_shape.insert(right_shape.begin() + batch_dims, length(rows) - batch_dims, 1);
  b.reshape(left, joined(rows, Dims(columns.size(), 1), depth));
  b.reshape(right, right_shape);
  return joined(rows, columns);
}

// Spreads both operands, which are in memory, over those dimensions.
void spread(Builder& b, Expr& left, Expr& right, int batch_dims, int summed_dims) {
  const int m_end = left.rank() - summed_dims;
  const Dims free = interleave(b, left, right, batch_dims, summed_dims);
  left.broadcast(joined(free, DimsRef(left.shape).last(summed_dims)));
  right.broadcast(left.shape);
  if (align(left, right)) return;
  // Factors that do not nest are rare; a flat copy of the right operand lines up with any.
  ir::Box distinct = ir::Box::whole(right.shape);
  for (int dim = batch_dims; dim < m_end; ++dim) distinct.sizes[dim] = 1;
  b.slice(right, distinct);
  b.realize_whole(right);
  right.broadcast(left.shape);
  LAZULI_ASSERT(align(left, right));
}

// `order` is that of classify().
GemmSize size_of_gemm(const Builder& b, const Nest& nest, const Dims& order) {
  Nest ordered{nest.extents, nest.roles, nest.accesses};
  ordered.reorder_axes(order);
  ordered.coalesce();
  const Access& a = ordered.accesses[0];
  GemmSize size{nest.extent_of(kBatch), nest.extent_of(kRow), nest.extent_of(kDepth),
                nest.extent_of(kColumn), a.dtype};
  for (int axis = 0; axis < ordered.axes(); ++axis) {
    if (ordered.roles[axis] == kBatch && a.strides[axis] == 0)
      size.batches_sharing_a *= ordered.extents[axis];
    if (ordered.roles[axis] != kDepth) continue;

    size.a_step = std::abs(a.strides[axis]) * size_of(a.dtype);
    size.b_step = std::abs(ordered.accesses[1].strides[axis]) * size_of(ordered.accesses[1].dtype);
    size.even_depth = ordered.extents[axis];
  }
  size.a_overlaps = ordered.reach(a) * size_of(a.dtype) > b.program.variables[a.variable].bytes;
  return size;
}

// Makes the GEMM read a dense copy of its left operand, with the depth innermost.
void copy_left(Builder& b, Nest& operands, const Dims& order) {
  Access& a = operands.accesses[0];
  Dims distinct = operands.extents;
  for (int axis = 0; axis < operands.axes(); ++axis) {
    if (a.strides[axis] == 0) distinct[axis] = 1;
  }
  Expr from = Expr::strided(a.variable, a.dtype, distinct, a.strides);
  from.accesses[0].offset = a.offset;
  from.accesses[0].moves = a.moves;
  // Where the operand stays in memory anyway, whatever makes it would only be slowed by the copy.
  const Expr copy = b.allocate(a.dtype, distinct, order);
  b.store(copy, std::move(from), b.facts[a.variable].shared);
  a = copy.accesses[0];
  a.strides = copy.dim_strides();
}

// Emits the GEMM, which stores its sums at `to`. That has a stride for each free axis.
void emit_gemm(Builder& b, Gemm gemm, const Dims& order, const Access& to) {
  Nest& nest = gemm.operands;
  gemm.is_invariant = b.facts[nest.accesses[1].variable].invariant;
  const int free_axes = length(to.strides);
  Dims free_order;
  std::ranges::copy_if(order, std::back_inserter(free_order),
                       [&](int64_t axis) { return axis < free_axes; });
  // The sums are addressed as if their rows were all one panel apart.
  Nest epilogue{{nest.extents.begin(), nest.extents.begin() + free_axes}, {}, {}, {}};
  Dims sum_strides(free_axes);
  int64_t row_stride = b.target.panel(to.dtype);
  int64_t column_stride = 1;
  for (const int64_t axis : reversed(free_order)) {
    int64_t& stride = nest.roles[axis] == kColumn ? column_stride : row_stride;
    sum_strides[axis] = stride;
    stride *= nest.extents[axis];
  }
  for (int axis = 0; axis < free_axes; ++axis) {
    epilogue.roles.push_back(nest.roles[axis] == kColumn ? kColumn : kRow);
  }
  epilogue.store(
      to, epilogue.load({.variable = kAccumulator, .dtype = to.dtype, .strides = sum_strides}));
  epilogue.reorder_axes(free_order);
  epilogue.coalesce();
  nest.reorder_axes(order);
  nest.coalesce();
  b.emit({.kind = Statement::Gemm,
          .nest = std::move(epilogue),
          .gemm = std::make_unique<Gemm>(std::move(gemm))});
}

// Split-K: cuts the longest summed axis into `parts`, each of which has its own sums, and adds
// those up. `result` has the free axes, and `layout` is their order in memory.
Expr multiply_split_k(Builder& b, const Gemm& whole, int64_t parts, Expr result,
                      const Dims& layout) {
  const int free_axes = result.axes();
  const Dims& extents = whole.operands.extents;
  const int cut = static_cast<int>(std::max_element(extents.begin() + free_axes, extents.end()) -
                                   extents.begin());
  const int64_t size = round_up(ceil_div(extents[cut], parts),
                                whole.paired && b.target.has_matrices ? Target::kMatrixSide : 1);
  parts = ceil_div(extents[cut], size);
  const DType dtype = whole.operands.accesses[0].dtype;
  Access sums{.variable = b.new_variable(parts * result.points() * size_of(dtype)),
              .dtype = dtype,
              .strides = joined({result.points()}, dense_strides(result.extents, layout))};
  const auto emit_parts = [&](int64_t first, int64_t count, int64_t depth) {
    if (count == 0 || depth == 0) return;
    Gemm some = whole;
    Nest& nest = some.operands;
    nest.extents[cut] = depth;
    nest.insert_axis(0, count, kBatch);
    for (Access& access : nest.accesses) {
      access.strides[0] = size * access.strides[cut + 1];
      access.offset += first * access.strides[0];
    }
    Access to = sums;
    to.offset = first * result.points();
    const Dims order = classify(nest, free_axes + 1, true);
    emit_gemm(b, std::move(some), order, to);
  };
  emit_parts(0, extents[cut] / size, size);
  emit_parts(extents[cut] / size, 1, extents[cut] % size);
  const Dims shape = result.shape;
  result.broadcast(joined({parts}, shape));
  result = reduce(b, result.reading(sums), Op::Add, joined({1}, shape));
  b.reshape(result, shape);
  return result;
}

Expr multiply_scaled(Builder& b, Expr left, Expr right, ir::Coding coding) {
  b.realize_row_major(left);
  b.realize_row_major(right);
  const int64_t groups = right.shape[1];
  const int64_t words = right.shape[2];
  Gemm work{.operands = {{left.shape[0], right.shape[0], groups, words},
                         {kRow, kColumn, kDepth, kDepth},
                         {left.accesses[0], right.accesses[0]}},
            .coding = coding,
            .block_words = (words - 1) / ir::LeftGroup::meeting(coding, words).blocks()};
  work.operands.accesses[0].strides = {groups * left.shape[2], 0, left.shape[2], 0};
  work.operands.accesses[1].strides = {0, groups * words, words, 1};
  Expr result = b.allocate(DType::F32, {left.shape[0], right.shape[0]}, range(0, 2));
  Access to = result.accesses[0];
  to.strides = {right.shape[0], 1};
  emit_gemm(b, std::move(work), {0, 2, 3, 1}, to);
  return result;
}

}  // namespace

Expr multiply(Builder& b, Expr left, Expr right, int batch_dims, int summed_dims,
              const GemmHints& hints) {
  const DType dtype = widened(left.dtype());
  const bool has_columns = product(DimsRef(right.shape).subspan(batch_dims + summed_dims)) > 1;
  const bool has_rows =
      product(DimsRef(left.shape).first(left.rank() - summed_dims).subspan(batch_dims)) > 1;
  if (hints.winograd_tile == 0) undo_widening(right);
  if (hints.winograd_tile == 0 && has_rows != has_columns &&
      is_cheaper_unstored(has_rows ? left : right)) {
    // It meets a single vector, so storing it first would move at least three times the bytes.
    const Dims shape = interleave(b, left, right, batch_dims, summed_dims);
    return multiply_and_sum(b, {std::move(left), std::move(right)}, shape, summed_dims);
  }
  b.realize(right);
  if (right.dtype() == DType::BF16 && b.target.multiplies_pairs) b.realize(left);
  if (b.target.multiplies_pairs && left.dtype() == DType::BF16 && right.dtype() == DType::BF16)
    lay_along_the_sum(b, left, right, batch_dims, summed_dims);
  const bool paired = hints.in_pairs || (b.target.multiplies_pairs && has_columns &&
                                         pair_up(left, right, batch_dims + summed_dims - 1));
  left.convert(dtype);
  b.realize(left);
  spread(b, left, right, batch_dims, summed_dims);

  const Dims shape(left.shape.begin(), left.shape.end() - summed_dims);
  const auto count_free = [&] { return left.axes_before(length(shape)); };
  const int64_t m = own_extent(left, count_free(), left.accesses[0], right.accesses[0]);
  const int64_t n = own_extent(left, count_free(), right.accesses[0], left.accesses[0]);
  if (hints.winograd_tile == 0 && !paired) {
    const int64_t depth = left.points() / product(shape);
    const bool tiny = is_many_tiny_products(product(shape) / (m * n), m, n, depth);
    if (tiny || std::max(m, n) == 1 || depth == 1) {
      left.windowed |= tiny;  // Unrolls the sum.
      return multiply_and_sum(b, {std::move(left), std::move(right)}, shape, summed_dims);
    }
    // Vectors run along the columns, so the columns should fill them. But windows would have to be
    // gathered to become columns.
    const bool narrow = 4 * n <= b.target.lanes(dtype) && m > 16 * n && !hints.left_is_windows;
    if (n == 1 || narrow) std::swap(left, right);
  }
  if (left.dtype() != dtype) {
    left.convert(dtype);
    b.realize(left);
    LAZULI_ASSERT(align(left, right));
  }

  const int free_axes = count_free();
  Gemm work{left, hints.winograd_tile, hints.taps, paired};
  Nest& nest = work.operands;
  nest.code.clear();
  nest.accesses.push_back(right.accesses[0]);
  // A flipped filter is read forwards, and the windows backwards, so that it packs by
  // transposition.
  for (int axis = free_axes; axis < nest.axes(); ++axis) {
    if (nest.accesses[1].strides[axis] < 0) nest.reverse_axis(axis);
  }
  const Dims order = classify(nest, free_axes, hints.winograd_tile != 0);
  LAZULI_ASSERT(contains(nest.roles, kColumn));

  Dims layout;
  std::ranges::copy_if(order, std::back_inserter(layout),
                       [&](int64_t axis) { return axis < free_axes; });
  if (hints.batch_inside_rows) {
    move_to_front(layout, [&](int64_t axis) { return nest.roles[axis] == kRow; });
  }
  Expr result;
  result.shape = shape;
  result.extents.assign(left.extents.begin(), left.extents.begin() + free_axes);
  result.roles.assign(left.roles.begin(), left.roles.begin() + free_axes);
  if (hints.winograd_tile == 0 && copies_left(size_of_gemm(b, nest, order), b.target))
    copy_left(b, nest, order);
  const int64_t parts = split_k(size_of_gemm(b, nest, order), b.target);
  if (parts > 1 && hints.winograd_tile == 0) {
    return multiply_split_k(b, work, parts, std::move(result), layout);
  }
  result.load({.variable = b.new_variable(result.points() * size_of(dtype)),
               .dtype = dtype,
               .strides = dense_strides(result.extents, layout)});
  emit_gemm(b, std::move(work), order, result.accesses[0]);
  result.coalesce();
  return result;
}

Expr encode(Builder& b, Expr x, ir::Coding coding) {
  b.realize_row_major(x);
  const ir::LeftGroup group{coding, x.shape[2]};
  Expr result = b.allocate(DType::I32, {x.shape[0], x.shape[1], group.words()}, range(0, 3));
  Nest nest{{x.shape[0] * x.shape[1]}, {kOuter}, {x.accesses[0], result.accesses[0]}};
  nest.accesses[0].strides = {group.size};
  nest.accesses[1].strides = {group.words()};
  nest.accesses[1].written = true;
  b.emit({.kind = Statement::Encode, .coding = coding, .nest = std::move(nest)});
  return result;
}

Expr multiply_coded(Builder& b, Expr left, Expr right, ir::Coding coding, int64_t block_words) {
  if (has_groups(coding)) return multiply_scaled(b, std::move(left), std::move(right), coding);
  for (Expr* e : {&left, &right}) {
    b.realize_whole(*e);
    if (e->shape.back() > 1 && e->dim_strides().back() != 1) b.copy(*e, range(0, e->rank()));
  }
  const int rows_end = left.rank() - (right.rank() - 2);
  const Dims shape = joined(to_dims(DimsRef(left.shape).first(rows_end)), Dims{right.shape[1]});
  // Batches lie inside rows, as a convolution's groups do.
  Expr result = b.allocate(DType::I32, shape, joined(range(1, rows_end), Dims{0, rows_end}));
  const Dims a = left.dim_strides();
  const Dims w = right.dim_strides();
  const Dims c = result.dim_strides();
  Gemm work{.operands = {.accesses = {left.accesses[0], right.accesses[0]}},
            .coding = coding,
            .block_words = block_words};
  Nest& nest = work.operands;
  Access to = result.accesses[0];
  for (Access* access : {&nest.accesses[0], &nest.accesses[1], &to}) access->strides.clear();
  const auto add_axis = [&](Role role, int64_t extent, std::array<int64_t, 3> strides) {
    nest.extents.push_back(extent);
    nest.roles.push_back(role);
    for (int i = 0; i < 2; ++i) nest.accesses[i].strides.push_back(strides[i]);
    if (role != kDepth) to.strides.push_back(strides[2]);
  };
  if (shape[0] > 1) add_axis(kBatch, shape[0], {a[0], w[0], c[0]});
  for (int dim = 1; dim < rows_end; ++dim) {
    if (shape[dim] > 1) add_axis(kRow, shape[dim], {a[dim], 0, c[dim]});
  }
  const int column = nest.axes();
  add_axis(kColumn, shape.back(), {0, w[1], 1});
  for (int dim = 2; dim + 1 < right.rank(); ++dim) {
    if (right.shape[dim] > 1) add_axis(kDepth, right.shape[dim], {a[rows_end + dim - 2], w[dim]});
  }
  add_axis(kDepth, right.shape.back(), {1, 1});
  const Dims order = joined(range(0, column), range(column + 1, nest.axes()), Dims{column});
  emit_gemm(b, std::move(work), order, to);
  return result;
}

}  // namespace lazuli::loops
