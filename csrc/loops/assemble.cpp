// Padding, concatenation and updates are not loops with conditions: each piece is stored on its
// own, straight into its part of the result, and so can fuse into the kernel that produces it.
#include "base/error.h"
#include "loops/builder.h"

namespace lazuli::loops {
namespace {

using ir::Box;

Expr part_of(Builder& b, Expr whole, const Box& box) {
  b.slice(whole, box);
  return whole;
}

// Stores `value` in the box of a new array, and what `outside` has there around it.
Expr framed(Builder& b, const Expr& outside, Expr value, const Box& box, Dims dim_order) {
  if (dim_order.empty()) dim_order = value.natural_dim_order();
  Expr result = b.allocate(outside.dtype(), outside.shape, dim_order);
  b.store(part_of(b, result, box), std::move(value));
  Box rest = Box::whole(result.shape);
  for (const int64_t dim : dim_order) {
    const int64_t end = box.starts[dim] + box.sizes[dim];
    for (const auto& [start, stop] :
         {std::pair<int64_t, int64_t>(0, box.starts[dim]), {end, result.shape[dim]}}) {
      rest.starts[dim] = start;
      rest.sizes[dim] = stop - start;
      if (stop > start) b.store(part_of(b, result, rest), part_of(b, outside, rest));
    }
    rest.starts[dim] = box.starts[dim];
    rest.sizes[dim] = box.sizes[dim];
  }
  return result;
}

bool fills_its_variable(Builder& b, const Expr& e) {
  if (!e.is_stored() || !e.is_whole() || e.accesses[0].variable < 0) return false;
  const Access& access = e.accesses[0];
  return access.offset == 0 && access.moves.empty() &&
         e.points() * size_of(e.dtype()) == b.variable_of(e).bytes &&
         access.strides == dense_strides(e.extents, stride_order(access.strides));
}

// A variable that starts out equal to `base` and may be written. If nothing else needs the base by
// then, the memory plan gives both one home, and the copy costs nothing.
Expr writable(Builder& b, Expr base, const Dims& dim_order) {
  base.coalesce();
  if (!fills_its_variable(b, base)) {
    b.copy(base, dim_order.empty() ? base.natural_dim_order() : dim_order);
    return base;
  }
  Statement copy{.kind = Statement::Copy};
  copy.nest.accesses.push_back({.variable = base.accesses[0].variable});
  base.accesses[0].variable = b.new_variable(b.variable_of(base).bytes);
  copy.nest.accesses.push_back({.variable = base.accesses[0].variable, .written = true});
  b.emit(std::move(copy));
  return base;
}

bool reads(const Expr& e, int variable) {
  return std::ranges::any_of(e.accesses, [&](const Access& a) { return a.variable == variable; });
}

// Makes `value` read its own point of `place` from variable `instead`. Fails if it reads any other.
bool redirect(Expr& value, Expr place, int instead) {
  if (!align(value, place)) return false;
  const Access& own = place.accesses[0];
  for (const Access& access : value.accesses) {
    if (access.variable == own.variable && !access.same_place(own)) return false;
  }
  for (Access& access : value.accesses) {
    if (access.variable == own.variable) access.variable = instead;
  }
  return true;
}

// Adds to `space` the position in `array` that the indices select: the access that follows the
// loops, and the instruction that holds the computed offset.
std::pair<Access, int> locate(Builder& b, Expr& space, const Expr& array, std::span<Expr> indices,
                              DimsRef follows) {
  const Dims strides = array.dim_strides();
  Dims followed(space.shape.size(), 0);
  int offset = -1;
  for (int dim = 0, next = 0; dim < array.rank(); ++dim) {
    if (follows[dim] >= 0) {
      followed[follows[dim]] += strides[dim];
      continue;
    }
    const auto with = [&](Op op, int value, int64_t number) {
      return space.scalar(
          op, DType::I64, value,
          space.add(Instr{.kind = Instr::Literal, .dtype = DType::I64, .word = number}));
    };
    int index = b.merge(space, std::move(indices[next++]));
    index = space.scalar(Op::Max, DType::I64, index, space.number(DType::I64, 0));
    index = with(Op::Min, index, array.shape[dim] - 1);
    if (strides[dim] != 1) index = with(Op::Mul, index, strides[dim]);
    offset = offset < 0 ? index : space.scalar(Op::Add, DType::I64, offset, index);
  }
  Expr linear = Expr::strided(kCounter, DType::I64, space.shape, followed);
  LAZULI_ASSERT(align(space, linear));
  Access access = array.accesses[0];
  access.strides = linear.accesses[0].strides;
  access.indirect = offset >= 0;
  return {access, offset};
}

// Rows that lie across memory are read an element at a time. If each is picked again and again, one
// transposing copy is cheaper.
void lay_picked_rows_flat(Builder& b, Expr& x, DimsRef follows, const Dims& shape) {
  constexpr int64_t kPicksWorthACopy = 4;
  if (product(shape) < kPicksWorthACopy * x.points() || shape.empty() ||
      !contains(follows, length(shape) - 1) || shape.back() < b.target.lanes())
    return;
  const Dims strides = x.dim_strides();
  const auto is_picked = [&](int64_t dim) { return follows[dim] < 0; };
  Dims order = range(0, x.rank());
  const auto lies_across = [&](int64_t dim) {
    return is_picked(dim) && x.shape[dim] > 1 && strides[dim] == 1;
  };
  if (std::ranges::none_of(order, lies_across) || is_picked(order.back())) return;
  move_to_front(order, is_picked);
  b.copy(x, order);
}

// A scatter whose vectors of columns each went through all the rows would fetch every row many
// times, a sliver at a time. So the columns run innermost, in just enough pieces for the threads.
void scatter_whole_rows(Nest& nest, int64_t base_bytes, const Target& target) {
  constexpr int64_t kNarrowestPiece = 16;
  const Access& to = *std::ranges::find_if(nest.accesses, &Access::written);
  const int axis = static_cast<int>(std::ranges::find(to.strides, 1) - to.strides.begin());
  if (axis == nest.axes() || !contains(nest.roles, kReduced)) return;
  const int64_t columns = nest.extents[axis];
  if (columns <= kNarrowestPiece) return;
  const int64_t wanted = ceil_div(target.threads, nest.extent_of(kOuter) / columns);
  // While the rows are in cache, two threads on narrow halves of them are slower than one.
  const bool is_cached =
      std::max(nest.points() * size_of(to.dtype), base_bytes) <= 4 * target.l2_bytes;
  const int64_t narrowest = (is_cached ? 4 : 1) * kNarrowestPiece;
  int64_t pieces = 1;
  for (int64_t more = 2; pieces < wanted && more * narrowest <= columns; ++more) {
    if (columns % more == 0) pieces = more;
  }
  if (pieces > 1) nest.split_axis(axis, columns / pieces);
  const int inner = pieces > 1 ? axis + 1 : axis;
  nest.roles[inner] = kReduced;
  nest.reorder_axes(joined(range(0, inner), range(inner + 1, nest.axes()), Dims{inner}));
}

// Whether each element is computed from the same one of a single array in memory.
bool maps_one_array(const Expr& e) {
  return e.is_whole() && e.accesses.size() == 1 && e.accesses[0].variable >= 0 &&
         !e.accesses[0].indirect;
}

}  // namespace

Expr pad(Builder& b, Expr x, const Expr& fill, const Dims& before, const Dims& shape,
         Dims dim_order) {
  Box box = Box::whole(x.shape);
  box.starts = before;
  Expr outside = fill;
  b.broadcast(outside, shape);
  return framed(b, outside, std::move(x), box, std::move(dim_order));
}

Expr concat(Builder& b, std::span<Expr> parts, int64_t dim, const Dims& shape, Dims dim_order) {
  if (dim_order.empty()) {
    const auto size = [](const Expr& e) { return std::pair(!e.accesses.empty(), e.points()); };
    dim_order = std::ranges::max_element(parts, {}, size)->natural_dim_order();
  }
  Expr result = b.allocate(parts[0].dtype(), shape, dim_order);
  int64_t start = 0;
  for (Expr& part : parts) {
    Expr place = result;
    b.narrow(place, dim, start, part.shape[dim]);
    start += part.shape[dim];
    b.store(std::move(place), std::move(part));
  }
  return result;
}

Expr update(Builder& b, Expr base, Expr value, const Box& box, Dims dim_order) {
  base.coalesce();
  const bool stored = fills_its_variable(b, base);
  const int old = stored ? base.accesses[0].variable : kCounter;
  bool overlaps = stored && reads(value, old);
  if (overlaps) {
    Expr trial = value;
    overlaps = !redirect(trial, part_of(b, base, box), old);
  }
  // Most of the array is new, and cannot be written over the old: copy the rest instead.
  const bool unit_steps = std::ranges::all_of(box.steps, [](int64_t step) { return step == 1; });
  if ((!stored || overlaps) && unit_steps && box.is_static() &&
      2 * value.points() >= base.points()) {
    if (!base.is_whole()) b.realize_whole(base);
    return framed(b, base, std::move(value), box, std::move(dim_order));
  }
  if (overlaps) b.copy(value, value.natural_dim_order());
  Expr result = writable(b, base, dim_order);
  if (stored) redirect(value, part_of(b, base, box), result.accesses[0].variable);
  b.store(part_of(b, result, box), std::move(value), true);
  return result;
}

Expr gather(Builder& b, Expr x, std::span<Expr> indices, DimsRef follows, const Dims& shape) {
  // Where few elements are wanted, as of a table that is widened, only those are computed.
  x.coalesce();
  if (!maps_one_array(x) || product(shape) > x.points()) b.realize_whole(x);
  lay_picked_rows_flat(b, x, follows, shape);
  Expr result;
  result.broadcast(shape);
  const auto [access, offset] = locate(b, result, x, indices, follows);
  Small<int, 16> position;
  for (Instr instr : x.code) {
    for (int& operand : instr.operands) operand = operand < 0 ? operand : position[operand];
    position.push_back(instr.kind == Instr::Load ? result.load(access, offset) : result.add(instr));
  }
  result.yield(position.back());
  return result;
}

Expr scatter(Builder& b, Expr base, Expr updates, std::span<Expr> indices, DimsRef follows,
             Op combine, const Dims& dim_order) {
  if (base.is_stored()) {
    // What is computed from the base must be in memory before the base changes.
    const auto detach = [&](Expr& e) {
      if (reads(e, base.accesses[0].variable)) b.copy(e, e.natural_dim_order());
    };
    detach(updates);
    std::ranges::for_each(indices, detach);
  }
  const bool follows_updates =
      dim_order.empty() && base.accesses.empty() && base.rank() == updates.rank();
  Expr result =
      writable(b, std::move(base), follows_updates ? updates.natural_dim_order() : dim_order);
  const int value = updates.value();
  const auto [access, offset] = locate(b, updates, result, indices, follows);
  updates.store(access, value, offset, combine);
  // Axes along which two updates may meet run in order, on one thread.
  for (int axis = 0; axis < updates.axes(); ++axis) {
    updates.roles[axis] = access.strides[axis] == 0 ? kReduced : kOuter;
  }
  updates.reorder_axes(stride_order(access.strides));
  updates.coalesce();
  scatter_whole_rows(updates, b.variable_of(result).bytes, b.target);
  b.emit({.ordered = true, .nest = std::move(updates)});
  return result;
}

}  // namespace lazuli::loops
