#include "loops/expr.h"

namespace lazuli::loops {
namespace {

// Each missing position follows the one before it, or leads if there is none.
Dims completed(Dims order, int count) {
  for (int64_t i = 0; i < count; ++i) {
    if (contains(order, i)) continue;
    order.insert(i == 0 ? order.begin() : std::ranges::find(order, i - 1) + 1, i);
  }
  return order;
}

}  // namespace

Expr Expr::scalar_number(DType dtype, ir::Word word) {
  Expr e;
  e.number(dtype, word);
  return e;
}

Expr Expr::strided(int variable, DType dtype, const Dims& shape, const Dims& strides) {
  Expr e;
  e.shape = shape;
  Access access{.variable = variable, .dtype = dtype};
  for (int dim = 0; dim < length(shape); ++dim) {
    if (shape[dim] == 1) continue;
    e.extents.push_back(shape[dim]);
    e.roles.push_back(factor_of(dim));
    access.strides.push_back(strides[dim]);
  }
  e.load(access);
  return e;
}

Expr Expr::reading(const Access& access) const {
  Expr e;
  e.shape = shape;
  e.extents = extents;
  e.roles = roles;
  e.load(access);
  return e;
}

bool Expr::is_row_major() const {
  return is_stored() && accesses[0].strides == row_major_strides(extents);
}

int Expr::axes_before(int64_t dim) const {
  return static_cast<int>(std::ranges::lower_bound(roles, dim, {}, &Role::dim) - roles.begin());
}

Dims Expr::axes_of(int64_t dim) const { return range(axes_before(dim), axes_before(dim + 1)); }

Dims Expr::dim_strides() const {
  Dims strides(shape.size(), 0);
  for (int axis = 0; axis < axes(); ++axis) strides[dim_of(axis)] = accesses[0].strides[axis];
  return strides;
}

void Expr::yield(int instr) {
  if (instr == value()) return;
  code.resize(instr + 1);
  remove_dead_code();
}

void Expr::convert(DType to) {
  if (to != dtype()) yield(scalar(Op::Convert, to, value()));
}

bool Expr::reshape(const Dims& to) {
  const auto regroup = [&](Nest& nest) {
    int axis = 0;
    for (int dim = 0; dim < length(to); ++dim) {
      for (int64_t left = to[dim]; left > 1; left /= nest.extents[axis++]) {
        if (left % nest.extents[axis] != 0) {
          if (nest.extents[axis] % left != 0) return false;
          nest.split_axis(axis, nest.extents[axis] / left);
        }
        nest.roles[axis] = factor_of(dim);
      }
    }
    return true;
  };
  // The axes are tried first as they are, without touching any access.
  if (Nest trial{extents, roles, {}, {}}; regroup(trial)) {
    regroup(*this);
  } else {
    Nest merged = *this;
    std::ranges::fill(merged.roles, factor_of(0));
    merged.coalesce();
    if (!regroup(merged)) return false;
    static_cast<Nest&>(*this) = std::move(merged);
  }
  shape = to;
  coalesce();
  return true;
}

void Expr::permute(DimsRef order) {
  reorder_axes(axis_order(order));
  const Dims moved_to = inverse(order);
  for (Role& role : roles) role = factor_of(moved_to[role.dim]);
  shape = pick(shape, order);
}

void Expr::broadcast(const Dims& to) {
  if (shape == to) return;
  const int added = length(to) - rank();
  for (Role& role : roles) role = factor_of(role.dim + added);
  for (int dim = 0; dim < length(to); ++dim) {
    if (to[dim] == 1 || (dim >= added && shape[dim - added] != 1)) continue;
    insert_axis(axes_before(dim), to[dim], factor_of(dim));
  }
  shape = to;
}

bool Expr::slice(int64_t dim, int64_t start, int64_t size, int64_t step, int64_t param) {
  if (size == shape[dim] && (step > 0 || size == 1)) return true;
  const Dims factors = axes_of(dim);
  if (param >= 0 && factors.size() > 1) return false;
  // Factors outside the one that the slice moves along stay at one index. Those inside it either
  // do too, or are kept whole.
  int moving = 0;
  int64_t inner = shape[dim] / extents[factors[0]];
  while (inner > 1 && start / inner == (start + (size - 1) * step) / inner) {
    inner /= extents[factors[++moving]];
  }
  const bool keeps_inner = step % inner != 0;
  if (keeps_inner && (step != 1 || start % inner != 0 || size % inner != 0)) return false;

  for (int i = length(factors) - 1; i >= 0; --i) {
    const int axis = static_cast<int>(factors[i]);
    const int64_t index = start % extents[axis];
    start /= extents[axis];
    if (i != moving) {
      if (i < moving || !keeps_inner) fix_axis(axis, index);
      continue;
    }
    extents[axis] = keeps_inner ? size / inner : size;
    for (Access& access : accesses) {
      int64_t& stride = access.strides[axis];
      access.offset += index * stride;
      if (param >= 0 && stride != 0) access.moves.emplace_back(param, stride);
      if (!keeps_inner) stride *= step / inner;
    }
    if (extents[axis] == 1) fix_axis(axis, 0);
  }
  shape[dim] = size;
  return true;
}

bool Expr::window(int64_t dim, int64_t size, int64_t step, int64_t dilation) {
  const Dims factors = axes_of(dim);
  if (size > 1) {
    if (factors.size() > 1) return false;
    insert_axis(axes(), size, factor_of(rank()));
    for (Access& access : accesses) access.strides.back() = access.strides[factors[0]] * dilation;
    windowed = true;
  }
  if (!slice(dim, 0, (shape[dim] - (size - 1) * dilation - 1) / step + 1, step, -1)) return false;
  shape.push_back(size);
  return true;
}

Dims Expr::natural_axis_order() const {
  const Access* largest = nullptr;
  int64_t most = 0;
  for (const Access& access : accesses) {
    if (!access.is_memory()) continue;
    // A gather's result is as large as the whole nest. Later variables win ties: they are warm.
    const int64_t size = access.indirect ? points() : reach(access);
    if (size > most ||
        (size == most && largest != nullptr && access.variable > largest->variable)) {
      largest = &access;
      most = size;
    }
  }
  if (largest == nullptr) return range(0, axes());
  Dims order = stride_order(largest->strides);
  while (!order.empty() && largest->strides[order.back()] == 0) order.pop_back();
  constexpr int64_t kWorthAVector = 8;
  if (!largest->indirect || order.empty() || largest->strides[order.back()] != 1 ||
      extents[order.back()] < kWorthAVector) {
    return completed(order, axes());
  }
  const int64_t adjacent = order.back();
  order = completed(order, axes());
  order.erase(std::ranges::find(order, adjacent));
  order.push_back(adjacent);
  return order;
}

Dims Expr::natural_dim_order() const {
  Dims order;
  for (const int64_t axis : natural_axis_order()) {
    // A dimension goes where its innermost factor is.
    if (axis + 1 == axes() || roles[axis + 1] != roles[axis]) order.push_back(dim_of(axis));
  }
  return completed(order, rank());
}

Dims Expr::axis_order(DimsRef dim_order) const {
  Dims order;
  for (const int64_t dim : dim_order) order.append(axes_of(dim));
  return order;
}

bool align(Expr& a, Expr& b) {
  Dims a_axes = range(0, a.axes());
  Dims b_axes = range(0, b.axes());
  return a.extents == b.extents || refine(a, a_axes, b, b_axes);
}

}  // namespace lazuli::loops
