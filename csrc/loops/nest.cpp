// Edits a nest's axes and its body.
#include "loops/nest.h"

#include <cmath>

#include "plan/plan.h"

namespace lazuli::loops {
namespace {

template <class List, class Item>
int intern(List& list, const Item& item) {
  const auto found = std::find(list.begin(), list.end(), item);
  if (found != list.end()) return static_cast<int>(found - list.begin());
  list.push_back(item);
  return length(list) - 1;
}

void erase_axis(Nest& nest, int axis) {
  nest.extents.erase(nest.extents.begin() + axis);
  nest.roles.erase(nest.roles.begin() + axis);
  for (Access& access : nest.accesses) access.strides.erase(access.strides.begin() + axis);
}

}  // namespace

int64_t Nest::reach(const Access& access) const {
  int64_t count = 1;
  for (int axis = 0; axis < axes(); ++axis) count *= access.strides[axis] != 0 ? extents[axis] : 1;
  return count;
}

std::pair<int64_t, int64_t> Nest::bounds(const Access& access, int held) const {
  std::pair result(access.offset, access.offset);
  for (int axis = 0; axis < axes(); ++axis) {
    const int64_t stride = axis == held ? 0 : access.strides[axis];
    (stride < 0 ? result.first : result.second) += (extents[axis] - 1) * stride;
  }
  return result;
}

int64_t Nest::extent_of(Role role) const {
  int64_t count = 1;
  for (int axis = 0; axis < axes(); ++axis) count *= roles[axis] == role ? extents[axis] : 1;
  return count;
}

Roles Nest::roles_of(DimsRef axes) const {
  Roles picked;
  for (const int64_t axis : axes) picked.push_back(roles[axis]);
  return picked;
}

void Nest::insert_axis(int position, int64_t extent, Role role) {
  extents.insert(extents.begin() + position, extent);
  roles.insert(roles.begin() + position, role);
  for (Access& access : accesses) access.strides.insert(access.strides.begin() + position, 0);
}

void Nest::fix_axis(int axis, int64_t index) {
  for (Access& access : accesses) access.offset += index * access.strides[axis];
  erase_axis(*this, axis);
}

void Nest::follow(int axis, int depth, int64_t scale, llvm::function_ref<bool(int)> stay) {
  for (Access& access : accesses) {
    const bool stays =
        access.variable >= 0 ? stay && stay(access.variable) : access.variable != kCounter;
    if (!stays && access.strides[axis] != 0)
      access.moves.emplace_back(plan::position_at(depth), access.strides[axis] * scale);
  }
}

void Nest::split_axis(int axis, int64_t inner_extent) {
  extents[axis] /= inner_extent;
  insert_axis(axis + 1, inner_extent, roles[axis]);
  for (Access& access : accesses) {
    access.strides[axis + 1] = access.strides[axis];
    access.strides[axis] *= inner_extent;
  }
}

void Nest::reverse_axis(int axis) {
  for (Access& access : accesses) {
    access.offset += (extents[axis] - 1) * access.strides[axis];
    access.strides[axis] = -access.strides[axis];
  }
}

void Nest::reorder_axes(DimsRef order) {
  if (std::ranges::is_sorted(order)) return;
  extents = pick(extents, order);
  roles = roles_of(order);
  for (Access& access : accesses) access.strides = pick(access.strides, order);
}

void Nest::coalesce() {
  for (int axis = axes() - 2; axis >= 0; --axis) {
    const auto even = [&](const Access& access) {
      return access.strides[axis] == access.strides[axis + 1] * extents[axis + 1];
    };
    if (roles[axis] != roles[axis + 1] || !std::ranges::all_of(accesses, even)) continue;
    extents[axis + 1] *= extents[axis];
    erase_axis(*this, axis);
  }
}

int Nest::add(const Access& access) { return intern(accesses, access); }
int Nest::add(const Instr& instr) { return intern(code, instr); }

int Nest::scalar(Op op, DType dtype, int a, int b, int c) {
  // A bound that is compiled in needs no test for NaN, which would double the cost of a clamp.
  if ((op == Op::Min || op == Op::Max) && is_float(dtype) && code[b].kind == Instr::Literal) {
    b = add(Instr{.kind = Instr::Constant, .dtype = dtype, .word = code[b].word});
  }
  return add(Instr{Instr::Scalar, op, dtype, -1, {a, b, c}});
}

// Other numbers often come from sizes, and compiling them in would tie the kernel to one shape.
int Nest::number(DType dtype, ir::Word word) {
  const double size = std::abs(is_float(dtype) ? ir::to_double(word) : static_cast<double>(word));
  const bool common = size == 0 || size == 1 || std::isinf(size);
  return add(
      Instr{.kind = common ? Instr::Constant : Instr::Literal, .dtype = dtype, .word = word});
}

int Nest::load(const Access& access, int moved_by) {
  const Instr::Kind kind = access.variable == kCounter ? Instr::Index : Instr::Load;
  return add(Instr{kind, ir::kReplace, access.dtype, add(access), {moved_by, -1, -1}});
}

void Nest::store(Access access, int value, int moved_by, Op combine) {
  access.written = true;
  code.push_back({Instr::Store, combine, access.dtype, add(access), {value, moved_by, -1}});
}

int Nest::append(const Nest& other, bool forward) {
  for (const int32_t origin : other.origins) add_origin(origin);
  Small<int, 16> position;
  for (Instr instr : other.code) {
    for (int& operand : instr.operands) operand = operand < 0 ? operand : position[operand];
    if (forward && instr.kind == Instr::Load) {
      const auto* writer = std::ranges::find_if(code, [&](const Instr& earlier) {
        return earlier.kind == Instr::Store &&
               accesses[earlier.access].variable == other.accesses[instr.access].variable;
      });
      if (writer != code.end()) {
        position.push_back(writer->operands[0]);
        continue;
      }
    }
    if (instr.access >= 0) instr.access = add(other.accesses[instr.access]);
    position.push_back(add(instr));
  }
  return position.back();
}

void Nest::remove_dead_code() {
  Small<bool, 64> needed;
  for (const Instr& instr : code) needed.push_back(instr.kind == Instr::Store);
  if (!code.empty() && !contains(needed, true)) needed.back() = true;
  for (int i = length(code) - 1; i >= 0; --i) {
    for (const int operand : code[i].operands) {
      if (needed[i] && operand >= 0) needed[operand] = true;
    }
  }
  const Small<Access, 2> old_accesses = std::move(accesses);
  accesses.clear();
  Small<int, 64> position(code.size());
  int kept = 0;
  for (int i = 0; i < length(code); ++i) {
    if (!needed[i]) continue;
    Instr instr = code[i];
    for (int& operand : instr.operands) operand = operand < 0 ? operand : position[operand];
    if (instr.access >= 0) instr.access = add(old_accesses[instr.access]);
    position[i] = kept;
    code[kept++] = instr;
  }
  code.resize(kept);
}

bool refine(Nest& a, Dims& a_axes, Nest& b, Dims& b_axes) {
  const auto split = [](Nest& nest, Dims& axes, int at, int64_t outer_extent) {
    const int axis = static_cast<int>(axes[at]);
    if (nest.extents[axis] % outer_extent != 0) return false;
    nest.split_axis(axis, nest.extents[axis] / outer_extent);
    for (int64_t& other : axes) other += other > axis ? 1 : 0;
    axes.insert(axes.begin() + at + 1, axis + 1);
    return true;
  };
  for (int i = 0; i < length(a_axes) && i < length(b_axes); ++i) {
    const int64_t in_a = a.extents[a_axes[i]];
    const int64_t in_b = b.extents[b_axes[i]];
    if (in_a > in_b && !split(a, a_axes, i, in_b)) return false;
    if (in_b > in_a && !split(b, b_axes, i, in_a)) return false;
  }
  return a_axes.size() == b_axes.size();
}

}  // namespace lazuli::loops
