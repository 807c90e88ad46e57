#include "cpu/plan/builder.h"

namespace lazuli::cpu {
namespace {

constexpr int64_t kMaxUnrolledTaps = 49;
// A vector across columns walks down this many rows before it moves on, so that the rows are still
// in cache for the next vector.
constexpr int64_t kColumnBlock = 128;
// Fewer rows than this cannot keep the cores busy, so long ones are cut into blocks.
constexpr int64_t kFewRows = 16;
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
    sum.tags = term.tags;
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
  const int value = length(nest.code) - 1;
  const bool reduces = contains(nest.tags, kReduced);
  nest.store(result,
             reduces ? nest.add(Instr{Instr::Reduce, combine, dtype, -1, {value, -1, -1}}) : value);
  nest.coalesce();
  b.emit({.nest = std::move(nest)});
}

// How many elements one block of a reduction should cover; 0 to leave it in one piece.
int64_t block_size(const Builder& b, const Nest& nest) {
  const int64_t reduced = nest.extent_of(kReduced);
  if (reduced <= 4 * kColumnBlock) return 0;
  const int axis = vectorize(nest, b.target).axis;
  if (nest.tags[axis] == kOuter) return kColumnBlock;
  return nest.extent_of(kOuter) < kFewRows && reduced > 4 * kRowBlock ? kRowBlock : 0;
}

// `nest` has its outer axes first. The result is row-major over them.
int reduce_nest(Builder& b, Nest nest, Op combine) {
  const DType dtype = nest.code.back().dtype;
  nest.coalesce();
  const int outer = static_cast<int>(std::ranges::count(nest.tags, kOuter));
  const int64_t rows = nest.extent_of(kOuter);
  Access result{.dtype = dtype, .strides = row_major_strides(DimsRef(nest.extents).first(outer))};
  result.strides.resize(nest.axes(), 0);
  const int64_t block = block_size(b, nest);
  if (block == 0) {
    result.buffer = b.new_buffer(rows * size_of(dtype));
    emit_reduction(b, std::move(nest), combine, result);
    return result.buffer;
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
    nest.tags[axis] = kOuter;
  }
  result.buffer = b.new_buffer(blocks * rows * size_of(dtype));
  const auto emit_blocks = [&](int64_t first, int64_t count, int64_t size) {
    if (count == 0 || size == 0) return;
    Nest part = nest;
    Access partial = result;
    for (Access& access : part.accesses) access.offset += first * per_block * access.strides[cut];
    partial.offset = first * rows;
    part.extents[cut] = count * size;
    part.split_axis(cut, size);
    part.tags[cut + 1] = kReduced;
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
  return reduce_nest(b, Expr::strided(result.buffer, dtype, {rows, blocks}, {1, rows}), combine);
}

}  // namespace

Expr reduce(Builder& b, Expr x, Op combine, const Dims& shape) {
  Dims kept;
  Dims reduced;
  for (const int64_t axis : x.natural_axis_order()) {
    (shape[x.tags[axis]] == 1 ? reduced : kept).push_back(axis);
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
  result.tags = pick(x.tags, kept);
  const DType dtype = x.dtype();
  x.reorder_axes(joined(kept, reduced));
  for (int axis = 0; axis < x.axes(); ++axis)
    x.tags[axis] = axis < length(kept) ? kOuter : kReduced;
  result.load({.buffer = reduce_nest(b, std::move(x), combine),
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
  const Access to{.buffer = b.new_buffer(x.points() * size_of(x.dtype())),
                  .dtype = x.dtype(),
                  .strides = dense_strides(x.extents, order)};
  Expr result = x.reading(to);
  x.store(to, x.add(Instr{Instr::Scan, combine, x.dtype(), -1, {x.value(), -1, -1}}));
  for (int64_t& tag : x.tags) tag = tag == dim ? kReduced : kOuter;
  x.reorder_axes(order);
  b.emit({.sealed = true, .nest = std::move(x)});
  return result;
}

}  // namespace lazuli::cpu
