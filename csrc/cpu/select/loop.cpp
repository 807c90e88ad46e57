// Fits a nest to a loop kernel.
#include "base/error.h"
#include "cpu/select/selector.h"

namespace lazuli::cpu {
namespace {

using loops::Access;
using loops::kOuter;
using loops::kParams;
using loops::kReduced;
using loops::Nest;

// A kernel call should cover this many points, or the loops around it dominate.
constexpr int64_t kPointsPerCall = 512;
// With fewer rows, most of a transposed square of registers would be empty.
constexpr int64_t kFewestRowsTransposed = 4;
// A short stride may be a size that will grow. Fewer points are not worth a kernel that knows it.
constexpr int64_t kFewestPointsStepped = 4096;
// The processor's own prefetcher takes over within a longer row.
constexpr int64_t kLongestRowFetched = 2048;
// With so many accesses, as a window has, their masks are worth a kernel that needs none.
constexpr size_t kFewestUnmasked = 30;

bool lies_across(const Access& access, int row, int column) {
  return access.is_memory() && !access.indirect && access.strides[row] == 1 &&
         access.strides[column] != 0 && access.strides[column] != 1;
}

void move_axis(Nest& nest, int from, int to) {
  Dims order = range(0, nest.axes());
  order.erase(order.begin() + from);
  order.insert(order.begin() + to, from);
  nest.reorder_axes(order);
}

// Whether most operands are the same for all rows, as a depthwise filter is.
bool rows_share_most(const Nest& nest, int row) {
  const auto shared = [&](const Access& a) {
    return a.is_memory() && a.strides[row] == 0 && a.strides[row + 1] != 0;
  };
  return 2 * std::ranges::count_if(nest.accesses, shared) >=
         std::ranges::count_if(nest.accesses, &Access::is_memory);
}

// Accesses with equal strides share them in the kernel. Those that are neither 0 nor a few elements
// along the vectors are arguments, and are added to `numbers`.
void group_accesses(const Nest& nest, int row, int vector_axis, LoopKernel& kernel,
                    Words& numbers) {
  Small<const Access*, 8> leaders;
  for (const Access& access : nest.accesses) {
    const int64_t bytes = access.element_bytes();
    const auto* same = std::ranges::find_if(leaders, [&](const Access* leader) {
      return leader->element_bytes() == bytes &&
             std::equal(access.strides.begin() + row, access.strides.end(),
                        leader->strides.begin() + row);
    });
    kernel.group_of_access.push_back(static_cast<int>(same - leaders.begin()));
    if (same != leaders.end()) continue;
    leaders.push_back(&access);
    LoopKernel::Group& group =
        kernel.groups.emplace_back(LoopKernel::Group{static_cast<int>(bytes), {}});
    for (int axis = row; axis < nest.axes(); ++axis) {
      const int64_t stride = access.strides[axis];
      const bool stepped = loops::is_short_step(stride) && access.is_memory() &&
                           nest.points() >= kFewestPointsStepped;
      const bool unit = (stride == 1 || stepped) && axis == vector_axis;
      if (unit) group.step = static_cast<int>(stride);
      // Rows count as moving even when there is one, which then needs no kernel of its own.
      const bool still =
          stride == 0 && (axis != row || access.variable == kParams || kernel.columns_outside);
      group.strides.push_back(still ? LoopKernel::Zero : unit ? LoopKernel::Unit : LoopKernel::Any);
      if (!still && !unit) numbers.push_back(stride * bytes);
    }
  }
}

void find_interleaved(const Nest& nest, LoopKernel& kernel) {
  const auto is_plain_store = [&](const Instr& instr) {
    return instr.kind == Instr::Store && instr.op == ir::kReplace &&
           !nest.accesses[instr.access].indirect;
  };
  Small<int> taken;
  for (const Instr& first : nest.code) {
    if (!is_plain_store(first)) continue;
    const int step = kernel.groups[kernel.group_of_access[first.access]].step;
    Access next = nest.accesses[first.access];
    // A store that waits for the others must not be overtaken.
    const auto meddles = [&](const Instr& instr) {
      return instr.access >= 0 && nest.accesses[instr.access].variable == next.variable &&
             !is_plain_store(instr);
    };
    if (step < 2 || std::ranges::any_of(nest.code, meddles)) continue;
    Small<int, 4> stores;
    for (; length(stores) < step; ++next.offset) {
      const auto is_next = [&](const Instr& instr) {
        return is_plain_store(instr) && nest.accesses[instr.access] == next;
      };
      const auto at =
          static_cast<int>(std::ranges::find_if(nest.code, is_next) - nest.code.begin());
      if (std::ranges::count_if(nest.code, is_next) != 1 || contains(taken, at)) break;
      stores.push_back(at);
    }
    if (length(stores) < step) continue;
    taken.append(stores);
    kernel.interleaved.push_back(stores);
  }
}

}  // namespace

int arrange_axes(Nest& nest, int column) {
  Dims order = range(0, nest.axes());
  loops::move_to_front(order, [&](int64_t axis) { return nest.roles[axis] == kOuter; });
  nest.reorder_axes(order);
  int outer = static_cast<int>(std::ranges::count(nest.roles, kOuter));
  if (column >= 0) move_axis(nest, static_cast<int>(inverse(order)[column]), outer - 1);
  for (; outer < 2; ++outer) nest.insert_axis(0, 1, kOuter);

  int row = outer - 2;
  if (nest.extents[row] * nest.extents[outer - 1] * nest.extent_of(kReduced) < kPointsPerCall) {
    for (int axis = row - 1; axis >= 0; --axis) {
      if (nest.extents[axis] > 2 * nest.extents[row]) row = axis;
    }
  }
  // An operand can be transposed only if it is adjacent along the rows.
  for (int axis = 0; axis < outer - 1 && outer == nest.axes(); ++axis) {
    const auto across = [&](const Access& a) { return lies_across(a, axis, outer - 1); };
    if (nest.extents[axis] >= kFewestRowsTransposed && std::ranges::any_of(nest.accesses, across))
      row = axis;
  }
  move_axis(nest, row, outer - 2);
  return outer;
}

void add_literals(const Nest& nest, Words& numbers) {
  for (const Instr& instr : nest.code) {
    if (instr.kind == Instr::Literal) ir::store(&numbers.emplace_back(0), instr.dtype, instr.word);
  }
}

plan::Nest select_nest(Selector& s, Nest nest, int outer, int vector_axis, bool whole_vectors) {
  LAZULI_ASSERT(nest.accesses.size() <= plan::kMaxPlaces);
  const int row = outer - 2;
  plan::Nest loop{.extents = {nest.extents.begin(), nest.extents.begin() + outer},
                  .numbers = {nest.extents.begin() + outer, nest.extents.end()}};
  loop.places.reserve(nest.accesses.size());
  loop.strides.reserve(outer * nest.accesses.size());
  for (int axis = 0; axis < outer; ++axis) {
    for (const Access& access : nest.accesses) {
      loop.strides.push_back(access.strides[axis] * access.element_bytes());
    }
  }
  const bool may_stage =
      outer == nest.axes() && vector_axis >= 0 && nest.extents[row] >= kFewestRowsTransposed;
  LoopKernel kernel{.code = {nest.code.begin(), nest.code.end()},
                    .axes = nest.axes() - row,
                    .vector_axis = vector_axis < 0 ? -1 : vector_axis - row,
                    .columns_outside = may_stage && rows_share_most(nest, row),
                    .whole_vectors = whole_vectors};
  // Each vector of columns walks down the rows, which have to stay in cache for the next one.
  if (kernel.columns_outside) loop.rows_per_call = plan::kSquare;
  for (int i = 0; i < length(nest.accesses); ++i) {
    Access& access = nest.accesses[i];
    loop.places.push_back(s.place(access));
    const bool is_large =
        access.variable >= 0 && s.program.variables[access.variable].bytes > s.target.l2_bytes / 2;
    if (is_large && !access.indirect && access.strides[row] != 0 && access.strides[row + 1] == 1 &&
        std::ranges::count(loop.places, loop.places.back()) == 1) {
      loop.streamed.push_back(i);
    }
    if (is_large && access.indirect && vector_axis == nest.axes() - 1 &&
        access.strides[vector_axis] == 1 && kernel.fetched_ahead < 0 &&
        nest.extents[vector_axis] * size_of(access.dtype) <= kLongestRowFetched) {
      kernel.fetched_ahead = i;
    }
    if (may_stage && lies_across(access, row, row + 1)) {
      const int bytes = size_of(access.dtype);
      loop.staged.push_back(
          {i, s.result.kernels.request(TransposeKernel{bytes}), bytes, access.written});
      access.strides[row] = plan::kSquare;
      access.strides[row + 1] = 1;
    }
  }
  group_accesses(nest, row, vector_axis, kernel, loop.numbers);
  if (outer == nest.axes()) find_interleaved(nest, kernel);
  add_literals(nest, loop.numbers);
  loop.kernel = s.result.kernels.request(std::move(kernel));
  return loop;
}

plan::Nest select_copying(Selector& s, Nest nest) {
  nest.coalesce();
  std::ranges::fill(nest.roles, kOuter);
  const int outer = arrange_axes(nest, nest.axes() - 1);
  return select_nest(s, std::move(nest), outer, outer - 1);
}

plan::Loop as_loop(plan::Nest nest, plan::Window window) {
  const plan::Cut rows{nest.rows()};
  const plan::Cut columns{nest.columns()};
  return {std::move(nest), rows, columns, std::move(window)};
}

plan::Node select_loop(Selector& s, const loops::Statement& statement) {
  if (!statement.window.empty())
    return {as_loop(select_nest(s, statement.nest, 2, 1), statement.window)};
  Nest nest = statement.nest;
  nest.coalesce();
  const auto [axis, cycles] = vectorize(nest, s.target);
  for (const Access& access : nest.accesses) {
    if (access.is_memory())
      s.note().bytes += static_cast<double>(nest.reach(access) * size_of(access.dtype));
  }
  if (!statement.ordered) jam(nest, axis, s.target);
  const bool along_reduced = axis >= 0 && nest.roles[axis] == kReduced;
  if (along_reduced) move_axis(nest, axis, nest.axes() - 1);
  const int outer = arrange_axes(nest, along_reduced ? -1 : axis);
  // A single point may as well use the kernel that longer runs do.
  const bool single = nest.points() == 1 && !statement.ordered;
  if (single) {
    for (Access& access : nest.accesses) access.strides.back() = access.variable == kParams ? 0 : 1;
  }
  const int vector_axis = along_reduced ? nest.axes() - 1 : axis >= 0 || single ? outer - 1 : -1;
  const bool whole_vectors = vector_axis == outer - 1 && nest.accesses.size() >= kFewestUnmasked &&
                             nest.extents[vector_axis] % s.target.lanes() == 0;
  plan::Loop loop = as_loop(select_nest(s, std::move(nest), outer, vector_axis, whole_vectors));
  // Tasks end between vectors, and between the widest squares that are transposed in registers.
  loop.rows.unit = loop.nest.staged.empty() ? 1 : 16;
  loop.columns.unit = vector_axis == outer - 1 ? s.target.lanes() : 1;
  return s.launch(std::move(loop), cycles);
}

}  // namespace lazuli::cpu
