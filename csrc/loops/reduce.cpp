// Reductions and scans. A long reduction is cut into blocks, whose results are reduced in turn.
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

constexpr int64_t kMaxUnrolledTaps = 49;
// A vector across columns walks down this many rows before it moves on, so that the rows are still
// in cache for the next vector.
constexpr int64_t kColumnBlock = 128;
// Rows that lie a page or more apart are each a stream of their own, and a core prefetches few.
constexpr int64_t kPageBytes = 4096;
constexpr int64_t kMostStreams = 16;
// Fewer rows than this for each thread cannot be shared evenly, so long ones are cut into blocks.
constexpr int64_t kRowsPerThread = 8;
constexpr int64_t kRowBlock = 16384;

// A small window becomes straight-line code, which fuses like any elementwise work.
Expr unrolled(const Expr& x, Op combine, const Dims& reduced_axes, const Dims& shape) {
  const int64_t taps = product(pick(x.extents, reduced_axes));
  const bool fuses = combine == Op::Add && is_float(x.dtype()) &&
                     x.code.back().kind == Instr::Scalar && x.code.back().op == Op::Mul;
  Expr sum;
  // Two running totals halve the chain of dependent instructions.
  std::array totals{-1, -1};
  for (int64_t tap = 0; tap < taps; ++tap) {
    Expr term = x;
    int64_t rest = tap;
    for (const int64_t axis : reversed(reduced_axes)) {
      term.fix_axis(static_cast<int>(axis), rest % x.extents[axis]);
      rest /= x.extents[axis];
    }
    sum.extents = term.extents;
    sum.roles = term.roles;
    const int value = sum.append(term);
    const Instr last = sum.code[value];
    int& total = totals[fuses ? tap % 2 : 0];
    if (total < 0) {
      total = value;
    } else if (fuses) {
      total = sum.scalar(Op::Fma, x.dtype(), last.operands[0], last.operands[1], total);
    } else {
      total = sum.scalar(combine, x.dtype(), total, value);
    }
  }
  sum.shape = shape;
  sum.yield(totals[1] < 0 ? totals[0] : sum.scalar(combine, x.dtype(), totals[0], totals[1]));
  sum.remove_dead_code();
  return sum;
}

void emit_reduction(Builder& b, Nest nest, Op combine, const Access& result) {
  const DType dtype = nest.code.back().dtype;
  int value = length(nest.code) - 1;
  if (contains(nest.roles, kReduced)) {
    value = nest.add(Instr{Instr::Reduce, combine, dtype, -1, {value, -1, -1}});
  }
  nest.store(result, dtype == result.dtype ? value : nest.scalar(Op::Convert, result.dtype, value));
  nest.coalesce();
  b.emit({.nest = std::move(nest)});
}

// How many elements one block of a reduction should cover; 0 to leave it in one piece.
int64_t block_size(const Builder& b, const Nest& nest) {
  const int64_t reduced = nest.extent_of(kReduced);
  if (reduced < 2 * kMostStreams) return 0;
  const bool streams = std::ranges::any_of(nest.accesses, [&](const Access& access) {
    return access.variable >= 0 &&
           b.program.variables[access.variable].bytes > 2 * b.target.l2_bytes &&
           std::abs(access.strides.back()) * size_of(access.dtype) >= kPageBytes;
  });
  if (reduced <= 4 * kColumnBlock && !streams) return 0;
  const int axis = vectorize(nest, b.target).axis;
  if (nest.roles[axis] == kOuter) return streams ? kMostStreams : kColumnBlock;
  // One thread gains too: a sum of blocks is more accurate.
  const bool few_rows = nest.extent_of(kOuter) < kRowsPerThread * std::max(b.target.threads, 2);
  return few_rows && reduced > 4 * kRowBlock ? kRowBlock : 0;
}

// Where short rows lie side by side, as the groups of a channels-last image do, vectors should run
// across them. This makes their last axis an outer one, and returns whether it could.
bool keep_short_rows(Builder& b, Nest& nest, int outer) {
  const int last = nest.axes() - 1;
  const auto is_side_by_side = [&](const Access& access) {
    return access.strides[last] == 1 && access.strides[outer - 1] == nest.extents[last] &&
           nest.reach(access) == nest.points();
  };
  if (outer == 0 || last <= outer || nest.extent_of(kReduced) < kMostStreams * nest.extents[last] ||
      std::ranges::none_of(nest.accesses, is_side_by_side))
    return false;
  Nest kept = nest;
  kept.roles[last] = kOuter;
  kept.reorder_axes(joined(range(0, outer), Dims{last}, range(outer, last)));
  if (!b.spread_over_short_axis(kept, outer)) return false;
  nest = std::move(kept);
  return true;
}

// `nest` has its outer axes first. The result is row-major over them.
int reduce_nest(Builder& b, Nest nest, Op combine, DType dtype) {
  nest.coalesce();
  const int outer = static_cast<int>(std::ranges::count(nest.roles, kOuter));
  const int64_t rows = nest.extent_of(kOuter);
  if (keep_short_rows(b, nest, outer)) {
    const int64_t width = nest.extents[outer];
    const int columns = reduce_nest(b, std::move(nest), combine, dtype);
    Expr partials = Expr::strided(columns, dtype, {rows, width}, {width, 1});
    for (Role& role : partials.roles) role = role.dim == 0 ? kOuter : kReduced;
    return reduce_nest(b, std::move(partials), combine, dtype);
  }
  Access result{.dtype = dtype, .strides = row_major_strides(DimsRef(nest.extents).first(outer))};
  result.strides.resize(nest.axes(), 0);
  const int64_t block = block_size(b, nest);
  if (block == 0) {
    result.variable = b.new_variable(rows * size_of(dtype));
    emit_reduction(b, std::move(nest), combine, result);
    return result.variable;
  }

  // The axis `cut` is divided into blocks; those outside it count blocks too.
  int cut = nest.axes() - 1;
  int64_t inside = 1;
  for (; inside * nest.extents[cut] <= block; --cut) inside *= nest.extents[cut];
  const int64_t extent = nest.extents[cut];
  int64_t per_block = block / inside;
  for (int64_t divisor = per_block; 2 * divisor > per_block; --divisor) {
    if (extent % divisor == 0) {
      per_block = divisor;
      break;
    }
  }
  int64_t blocks = 1;
  for (int axis = cut; axis >= outer; --axis) {
    result.strides[axis] = rows * blocks;
    blocks *= axis == cut ? ceil_div(extent, per_block) : nest.extents[axis];
    nest.roles[axis] = kOuter;
  }
  result.variable = b.new_variable(blocks * rows * size_of(dtype));
  const auto emit_blocks = [&](int64_t first, int64_t count, int64_t size) {
    if (count == 0 || size == 0) return;
    Nest part = nest;
    Access partial = result;
    for (Access& access : part.accesses) access.offset += first * per_block * access.strides[cut];
    partial.offset = first * rows;
    part.extents[cut] = count * size;
    part.split_axis(cut, size);
    part.roles[cut + 1] = kReduced;
    partial.strides.insert(partial.strides.begin() + cut + 1, 0);
    for (const int axis : {cut + 1, cut}) {
      if (part.extents[axis] > 1) continue;
      part.fix_axis(axis, 0);
      partial.strides.erase(partial.strides.begin() + axis);
    }
    Dims order = stride_order(partial.strides);
    part.reorder_axes(order);
    partial.strides = pick(partial.strides, order);
    emit_reduction(b, std::move(part), combine, partial);
  };
  emit_blocks(0, extent / per_block, per_block);
  emit_blocks(extent / per_block, 1, extent % per_block);
  Expr partials = Expr::strided(result.variable, dtype, {rows, blocks}, {1, rows});
  for (Role& role : partials.roles) role = role.dim == 0 ? kOuter : kReduced;
  // The blocks' sums are large, so rounding their total as it grows would undo the kernels' care.
  if (combine == Op::Add && is_float(dtype)) partials.convert(DType::F64);
  return reduce_nest(b, std::move(partials), combine, dtype);
}

}  // namespace

Expr reduce(Builder& b, Expr x, Op combine, const Dims& shape) {
  // Repeats change no extreme.
  for (int dim = 0; dim < x.rank() && (combine == Op::Min || combine == Op::Max); ++dim) {
    const auto moves = [&](const Access& access) {
      return std::ranges::any_of(x.axes_of(dim), [&](int64_t i) { return access.strides[i] != 0; });
    };
    if (shape[dim] == 1 && std::ranges::none_of(x.accesses, moves)) b.narrow(x, dim, 0, 1);
  }
  Dims kept;
  Dims reduced;
  for (const int64_t axis : x.natural_axis_order()) {
    (shape[x.dim_of(axis)] == 1 ? reduced : kept).push_back(axis);
  }
  const int64_t taps = product(pick(x.extents, reduced));
  if (taps == 1) return x;
  if (x.windowed && taps <= kMaxUnrolledTaps && x.code.size() <= 16 && !kept.empty()) {
    std::ranges::sort(reduced);
    return unrolled(x, combine, reduced, shape);
  }

  Expr result;
  result.shape = shape;
  result.extents = pick(x.extents, kept);
  result.roles = x.roles_of(kept);
  const DType dtype = x.dtype();
  x.reorder_axes(joined(kept, reduced));
  for (int axis = 0; axis < x.axes(); ++axis)
    x.roles[axis] = axis < length(kept) ? kOuter : kReduced;
  result.load({.variable = reduce_nest(b, std::move(x), combine, dtype),
               .dtype = dtype,
               .strides = row_major_strides(result.extents)});
  Dims logical = stride_order(kept);
  std::ranges::reverse(logical);
  result.reorder_axes(logical);
  return result;
}

Expr scan(Builder& b, Expr x, Op combine, int64_t dim) {
  if (x.axes_of(dim).size() > 1) b.realize_whole(x);
  Dims order = x.natural_axis_order();
  const Access to{.variable = b.new_variable(x.points() * size_of(x.dtype())),
                  .dtype = x.dtype(),
                  .strides = dense_strides(x.extents, order)};
  Expr result = x.reading(to);
  x.store(to, x.add(Instr{Instr::Scan, combine, x.dtype(), -1, {x.value(), -1, -1}}));
  for (Role& role : x.roles) role = role.dim == dim ? kReduced : kOuter;
  x.reorder_axes(order);
  b.emit({.ordered = true, .nest = std::move(x)});
  return result;
}

}  // namespace lazuli::loops
