#include "loops/builder.h"

#include <ranges>
#include <utility>

#include "base/error.h"

namespace lazuli::loops {
namespace {

// Whether computing an element again costs about as little as loading it would.
bool is_free(const Expr& e) {
  const bool scalar = std::ranges::all_of(e.accesses, [&](const Access& access) {
    return !access.is_memory() && e.reach(access) == 1;
  });
  return scalar || std::ranges::all_of(e.code, [](const Instr& instr) {
           return instr.kind == Instr::Scalar ? instr.op == Op::Convert : instr.operands[0] < 0;
         });
}

}  // namespace

int Builder::new_variable(int64_t bytes) {
  program.variables.push_back({.bytes = bytes});
  facts.emplace_back();
  return length(program.variables) - 1;
}

Expr Builder::allocate(DType dtype, const Dims& shape, DimsRef dim_order) {
  return Expr::strided(new_variable(product(shape) * size_of(dtype)), dtype, shape,
                       dense_strides(shape, dim_order));
}

void Builder::emit(Statement statement) {
  Nest& nest = statement.nest;
  const bool elementwise = statement.kind == Statement::Loop && !contains(nest.roles, kReduced);
  if (!elementwise || nest.origins.empty()) nest.add_origin(origin);
  std::pair maker(-1, false);
  for (const Access& read : nest.accesses) {
    if (!elementwise || statement.ordered || read.variable < 0 || read.written) continue;
    const bool whole =
        nest.reach(read) == nest.points() && !read.indirect &&
        nest.points() * size_of(read.dtype) == program.variables[read.variable].bytes;
    if (whole) maker = std::max(maker, facts[read.variable].maker);
  }
  if (maker.first < 0) maker = {emitted_++, statement.kind == Statement::Gemm};
  statement.for_each_use([&](int variable, bool written) {
    if (!written) return;
    ++facts[variable].writers;
    facts[variable].maker = maker;
  });
  program.body.push_back(std::move(statement));
}

Seq Builder::gather_statements(llvm::function_ref<void()> build) {
  Seq outer = std::exchange(program.body, {});
  build();
  return std::exchange(program.body, std::move(outer));
}

void Builder::repeat(int64_t count, const char* name, llvm::function_ref<void()> build, Nest uses) {
  ++depth;
  Seq body = gather_statements(build);
  --depth;
  Statement loop = scoped(Statement::For, {{plan::Span::whole(count)}, name}, std::move(body));
  loop.nest = std::move(uses);
  emit(std::move(loop));
}

Expr Builder::either(int flags, llvm::function_ref<Expr()> usual,
                     llvm::function_ref<Expr()> otherwise) {
  Expr result;
  Statement choice{
      .kind = Statement::If, .ordered = true, .nest = {.accesses = {{.variable = flags}}}};
  choice.body = gather_statements([&] { result = usual(); });
  choice.otherwise = gather_statements([&] { store(result, otherwise()); });
  emit(std::move(choice));
  return result;
}

void Builder::for_slabs(int64_t begin, int64_t end, int64_t size, const char* name,
                        llvm::function_ref<void(Slab)> build) {
  if (const int64_t count = (end - begin) / size; count > 1) {
    repeat(count, name, [&] { build({begin, size, depth - 1}); });
    begin += count * size;
  }
  for (; begin < end; begin += size) build({begin, std::min(size, end - begin)});
}

void Builder::narrow(Expr& e, int64_t dim, Slab slab, int64_t size, int64_t scale, int64_t shift) {
  if (slab.depth >= 0) {
    LAZULI_ASSERT(e.axes_of(dim).size() == 1);
    e.follow(e.axes_before(dim), slab.depth, slab.size * scale);
  }
  narrow(e, dim, slab.start * scale + shift, size);
}

void Builder::store(Expr destination, Expr value, bool ordered) {
  if (destination.points() == 0) return;
  value.broadcast(destination.shape);
  if (!align(destination, value)) {
    copy(value, range(0, value.rank()));
    LAZULI_ASSERT(align(destination, value));
  }
  value.store(destination.accesses[0], value.value());
  std::ranges::fill(value.roles, kOuter);
  // A flipped operand is read forwards, which may make it a plain transposition.
  for (int axis = 0; axis < value.axes(); ++axis) {
    const bool flipped = value.accesses.size() == 2 && value.accesses[0].strides[axis] < 0;
    if (flipped && value.accesses[1].strides[axis] > 1) value.reverse_axis(axis);
  }
  value.reorder_axes(stride_order(destination.accesses[0].strides));
  value.coalesce();
  if (!ordered && spread_over_short_axis(value, value.axes() - 1)) value.coalesce();
  emit({.ordered = ordered, .nest = std::move(value)});
}

bool Builder::spread_over_short_axis(Nest& nest, int axis) {
  constexpr int kVectorsOfALongAxis = 4;
  // Each copy is a launch, so it has to be used often, in a nest that takes far longer.
  constexpr int64_t kFewestUses = 32, kFewestPoints = 8192;
  if (depth > 0 || axis < 1 || nest.extents[axis] >= kVectorsOfALongAxis * target.lanes() ||
      nest.points() < kFewestPoints)
    return false;
  const auto spread_extents = [&](const Access& access) {
    Dims extents = nest.extents;
    for (int i = 0; i < nest.axes(); ++i) {
      if (access.strides[i] == 0 && i != axis && i != axis - 1) extents[i] = 1;
    }
    return extents;
  };
  const auto is_uneven = [&](const Access& access) {
    return access.strides[axis - 1] != access.strides[axis] * nest.extents[axis];
  };
  // Many, as a filter's taps are, do better in registers, unless that wastes lanes.
  constexpr int kMostSpread = 8;
  if (nest.extents[axis] % target.lanes() == 0 &&
      std::ranges::count_if(nest.accesses, is_uneven) > kMostSpread)
    return false;
  for (const Access& access : nest.accesses) {
    if (access.indirect || access.variable == kCounter) return false;
    if (is_uneven(access) && (access.written || access.variable < 0 ||
                              kFewestUses * product(spread_extents(access)) > nest.points()))
      return false;
  }
  for (Access& access : nest.accesses | std::views::filter(is_uneven)) {
    Expr copied =
        Expr::strided(access.variable, access.dtype, spread_extents(access), access.strides);
    copied.accesses[0].offset = access.offset;
    copied.accesses[0].moves = access.moves;
    copy(copied, range(0, copied.rank()));
    access = {.variable = copied.accesses[0].variable,
              .dtype = access.dtype,
              .strides = copied.dim_strides()};
  }
  return true;
}

void Builder::realize(Expr& e) {
  if (e.is_stored() && e.accesses[0].variable >= 0) return;
  // Along an axis where nothing changes, one element is enough.
  Expr distinct = e;
  Dims kept = e.extents;
  for (int axis = e.axes() - 1; axis >= 0; --axis) {
    const auto moves = [&](const Access& access) { return access.strides[axis] != 0; };
    if (std::ranges::any_of(e.accesses, moves)) continue;
    distinct.fix_axis(axis, 0);
    kept[axis] = 1;
  }
  Access result{.variable = new_variable(product(kept) * size_of(e.dtype())), .dtype = e.dtype()};
  result.strides = dense_strides(distinct.extents, distinct.natural_axis_order());
  Expr destination = distinct.reading(result);
  store(std::move(destination), std::move(distinct));
  for (int axis = 0; axis < e.axes(); ++axis) {
    if (kept[axis] == 1) result.strides.insert(result.strides.begin() + axis, 0);
  }
  e = e.reading(result);
  e.coalesce();
}

void Builder::copy(Expr& e, DimsRef dim_order) {
  Expr destination = allocate(e.dtype(), e.shape, dim_order);
  store(destination, std::move(e));
  e = std::move(destination);
}

void Builder::realize_whole(Expr& e) {
  e.coalesce();
  if (e.is_whole()) {
    realize(e);
  } else {
    copy(e, e.natural_dim_order());
  }
}

void Builder::realize_row_major(Expr& e) {
  if (!e.is_row_major() || e.accesses[0].variable < 0) copy(e, range(0, e.rank()));
}

void Builder::reshape(Expr& e, const Dims& shape) {
  if (e.reshape(shape)) return;
  copy(e, range(0, e.rank()));
  LAZULI_ASSERT(e.reshape(shape));
}

void Builder::broadcast(Expr& e, const Dims& shape) {
  if (product(shape) > e.points() && !is_free(e)) realize(e);
  e.broadcast(shape);
}

void Builder::slice(Expr& e, const ir::Box& box) {
  for (int dim = 0; dim < e.rank(); ++dim) {
    const auto attempt = [&] {
      return e.slice(dim, box.starts[dim], box.sizes[dim], box.steps[dim], box.params[dim]);
    };
    if (attempt()) continue;
    realize_whole(e);
    LAZULI_ASSERT(attempt());
  }
}

void Builder::narrow(Expr& e, int64_t dim, int64_t start, int64_t size) {
  ir::Box box = ir::Box::whole(e.shape);
  box.starts[dim] = start;
  box.sizes[dim] = size;
  slice(e, box);
}

void Builder::window(Expr& e, int64_t dim, int64_t size, int64_t step, int64_t dilation) {
  if (size > step && !is_free(e)) realize(e);
  if (e.window(dim, size, step, dilation)) return;
  realize_whole(e);
  LAZULI_ASSERT(e.window(dim, size, step, dilation));
}

int Builder::merge(Expr& into, Expr other) {
  // Each index of a gather may be long, and there may be dozens. A kernel's addresses have a bound.
  constexpr size_t kMostAccesses = 512;
  if (into.accesses.size() + other.accesses.size() > kMostAccesses) realize(other);
  broadcast(other, into.shape);
  if (!align(into, other)) {
    realize_whole(other);
    LAZULI_ASSERT(align(into, other));
  }
  return into.append(other);
}

Expr Builder::apply(Op op, DType dtype, std::span<Expr> operands) {
  Dims shape;
  for (const Expr& operand : operands) shape = ir::broadcast_shapes(shape, operand.shape);
  Expr e = std::move(operands[0]);
  broadcast(e, shape);
  std::array values{e.value(), -1, -1};
  for (int i = 1; i < length(operands); ++i) {
    e.windowed |= operands[i].windowed;
    values[i] = merge(e, std::move(operands[i]));
  }
  e.yield(e.scalar(op, dtype, values[0], values[1], values[2]));
  return e;
}

}  // namespace lazuli::loops
