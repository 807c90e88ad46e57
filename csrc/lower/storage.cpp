// Recovers slices, permutations and windows from the strides of a view, to read or write it.
#include "lower/storage.h"

#include <llvm/ADT/STLExtras.h>

#include "base/error.h"
#include "ir/custom_call.h"
#include "ir/shaping.h"
#include "lower/helpers.h"
#include "lower/layouts.h"
#include "lower/sharded_views.h"
#include "observe/metrics.h"

namespace lazuli::lower {
namespace {

using ir::Box;
using ir::DType;
using ir::Value;
using trace::Layout;

// The dimensions along which a view moves, from the largest stride to the smallest.
struct Moves {
  Dims sizes, strides;
  bool stay_apart = false;

  [[nodiscard]] Moves merged() const {
    Moves result;
    for (int i = 0; i < length(sizes); ++i) {
      if (!result.sizes.empty() && result.strides.back() == sizes[i] * strides[i]) {
        result.sizes.back() *= sizes[i];
        result.strides.back() = strides[i];
      } else {
        result.sizes.push_back(sizes[i]);
        result.strides.push_back(strides[i]);
      }
    }
    return result;
  }
};

// A view as a box in a stretch of its storage, seen with some shape.
struct Region {
  int64_t first = 0;
  Dims shape;
  Box box;
};

std::optional<Region> box_in(const Moves& moves, int64_t offset, int64_t total) {
  Region region;
  int64_t outer = total;
  for (int i = 0; i <= length(moves.sizes); ++i) {
    const bool last = i == length(moves.sizes);
    const int64_t pitch = last ? 1 : std::gcd(moves.strides[i], outer);
    if (last && outer == 1) break;
    region.shape.push_back(outer / pitch);
    region.box.starts.push_back(offset % outer / pitch);
    region.box.sizes.push_back(last ? 1 : moves.sizes[i]);
    region.box.steps.push_back(last ? 1 : moves.strides[i] / pitch);
    region.box.params.push_back(-1);
    if (region.box.starts[i] + (region.box.sizes[i] - 1) * region.box.steps[i] >= region.shape[i]) {
      return std::nullopt;
    }
    outer = pitch;
  }
  return region;
}

// `offset` becomes known, unless the region can follow it as it varies.
std::optional<Region> find_region(const Moves& moves, Offset& offset, int64_t total,
                                  Params& params) {
  const int64_t start = offset.param < 0 ? offset.known : params.peek(offset.param);
  LAZULI_ASSERT(start >= 0 && start + span_of(moves.sizes, moves.strides) <= total);
  std::optional<Region> region = box_in(moves, start, total);
  if (region && offset.param >= 0 && !region->shape.empty()) {
    const Dims pitches = row_major_strides(region->shape);
    Box& box = region->box;
    for (int i = 0; i < length(pitches); ++i) {
      const int64_t most = region->shape[i] - 1 - (box.sizes[i] - 1) * box.steps[i];
      const int digit =
          params.add_digit({offset.param, pitches[i], i == 0 ? 0 : region->shape[i], most});
      box.starts[i] = 0;
      if (most > 0) box.params[i] = digit;
    }
    return region;
  }
  if (offset.param >= 0) offset = {params.fix(offset.param)};
  if (region) return region;
  // The view's rows may not be the storage's: try a stretch that starts where the view does.
  const int64_t stretch = moves.sizes[0] * moves.strides[0];
  const int64_t first = std::min(start, total - stretch);
  if (first >= 0) region = box_in(moves, start - first, stretch);
  if (region) region->first = first;
  return region;
}

std::optional<Region> find_merged_region(const Moves& moves, Offset& offset, int64_t total,
                                         Params& params) {
  const int64_t start = offset.param < 0 ? offset.known : params.peek(offset.param);
  const bool stays = moves.stay_apart && box_in(moves, start, total);
  return find_region(stays ? moves : moves.merged(), offset, total, params);
}

Box stretch_of(const Region& region) {
  return {{region.first}, {product(region.shape)}, {1}, {-1}};
}

Value shaped_as(Value elements, const Region& region) {
  if (product(region.shape) != elements.numel()) {
    elements = slice(reshape(elements, {elements.numel()}), stretch_of(region));
  }
  return reshape(elements, region.shape);
}

void count_flat_access() {
  static auto& flat_accesses = metrics::counter("flat_accesses");
  ++flat_accesses;
}

Value read_moves(Value elements, const Moves& moves, Offset offset, Params& params) {
  if (const auto region = find_merged_region(moves, offset, elements.numel(), params)) {
    return reshape(slice(shaped_as(elements, *region), region->box), moves.sizes);
  }
  // Two dimensions are read as one, and then as windows along it. Where they overlap, that is just
  // what the view is; otherwise it addresses the storage as a flat array.
  const int rank = length(moves.sizes);
  int outer = rank - 2;
  while (outer >= 0 &&
         moves.strides[outer] > (moves.sizes[outer + 1] - 1) * moves.strides[outer + 1])
    --outer;
  if (outer < 0) {
    count_flat_access();
    outer = rank - 2;
  }
  const int inner = outer + 1;
  const int64_t unit = std::gcd(moves.strides[outer], moves.strides[inner]);
  Moves joint = moves;
  joint.sizes[outer] = ((moves.sizes[outer] - 1) * moves.strides[outer] +
                        (moves.sizes[inner] - 1) * moves.strides[inner]) /
                           unit +
                       1;
  joint.strides[outer] = unit;
  joint.sizes.erase(joint.sizes.begin() + inner);
  joint.strides.erase(joint.strides.begin() + inner);
  const Dims order = stride_order(joint.strides);
  Value line =
      read_moves(elements, {pick(joint.sizes, order), pick(joint.strides, order)}, offset, params);
  line = window(permute(line, inverse(order)), outer, moves.sizes[inner],
                moves.strides[outer] / unit, moves.strides[inner] / unit);
  return permute(line, joined(range(0, inner), Dims{rank - 1}, range(inner, rank - 1)));
}

Value write_moves(Value elements, const Moves& moves, Offset offset, Value value, Params& params) {
  const Dims flat{elements.numel()};
  if (const auto region = find_merged_region(moves, offset, elements.numel(), params)) {
    const Value part =
        update(shaped_as(elements, *region), reshape(value, region->box.sizes), region->box);
    if (part.numel() == elements.numel()) return part;
    return update(reshape(elements, flat), reshape(part, {part.numel()}), stretch_of(*region));
  }
  count_flat_access();
  Value position = constant(value.graph(), DType::I64, offset.known);
  for (int i = 0; i < length(moves.sizes); ++i) {
    Dims shape(moves.sizes.size() - i, 1);
    shape[0] = moves.sizes[i];
    position = position + reshape(iota(value.graph(), shape[0]), shape) * moves.strides[i];
  }
  return scatter(reshape(elements, flat), value, {position}, {-1}, ir::kReplace);
}

// The view's sizes with 1 wherever it does not move.
Dims distinct_sizes(const Layout& view) {
  Dims sizes = view.sizes;
  for (int dim = 0; dim < view.rank(); ++dim) sizes[dim] = view.strides[dim] == 0 ? 1 : sizes[dim];
  return sizes;
}

Moves moves_of(const Layout& view, const Dims& order, bool stay_apart = false) {
  Moves moves{.stay_apart = stay_apart};
  for (const int64_t dim : order) {
    if (view.sizes[dim] == 1 || view.strides[dim] == 0) continue;
    moves.sizes.push_back(view.sizes[dim]);
    moves.strides.push_back(view.strides[dim]);
  }
  return moves;
}

Value unshaped(Value x) { return x.node().op == ir::Op::Reshape ? operand_of(x, 0) : x; }

bool is_same_view(Value a, Value b) {
  if (a.id() == b.id()) return true;
  const ir::Node& one = a.node();
  const ir::Node& other = b.node();
  return is_view(one.op) && one.op == other.op && one.shape == other.shape &&
         one.attrs == other.attrs && is_same_view(operand_of(a, 0), operand_of(b, 0));
}

// Does a scatter into a view on all the elements of its storage. `dims` are those of the view that
// move. Without a region, the elements are one flat array.
Value scatter_through(Value elements, Value original, const Layout& view, const Dims& dims,
                      const std::optional<Region>& region, int64_t offset) {
  ir::Graph& graph = elements.graph();
  const ir::Node node = original.node();
  const Value updates = operand_of(original, 1);
  const auto position_in = [&](int64_t dim) {
    const int64_t follows = node.attrs[dim];
    if (follows >= 0) return along(iota(graph, updates.size(follows)), follows, updates.rank());
    const auto before = std::count(node.attrs.begin(), node.attrs.begin() + dim, -1);
    const Value index = operand_of(original, 2 + static_cast<int>(before));
    return minimum(maximum(index, 0), view.sizes[dim] - 1);
  };
  const auto combine = static_cast<ir::Op>(node.attrs.back());
  if (!region) {
    Value position = constant(graph, DType::I64, offset);
    for (const int64_t dim : dims) position = position + position_in(dim) * view.strides[dim];
    return scatter(reshape(elements, {elements.numel()}), updates, {position}, {-1}, combine);
  }
  const Box& box = region->box;
  ir::Values indices;
  Dims follows;
  for (int i = 0; i < length(region->shape); ++i) {
    const bool moves = i < length(dims);
    const bool is_direct = box.starts[i] == 0 && box.steps[i] == 1 && box.params[i] < 0;
    follows.push_back(moves && is_direct ? node.attrs[dims[i]] : -1);
    if (follows.back() >= 0) continue;
    Value index = constant(graph, DType::I64, box.starts[i]);
    if (box.params[i] >= 0) index = param(graph, static_cast<int>(box.params[i]), DType::I64);
    indices.push_back(moves ? index + position_in(dims[i]) * box.steps[i] : index);
  }
  return scatter(reshape(elements, region->shape), updates, indices, follows, combine);
}

// The same elements, with their bytes as a last dimension.
Layout as_bytes(const Layout& view) {
  Layout bytes{c10::kByte, joined(view.sizes, Dims{view.item_bytes()}), view.strides};
  for (int64_t& stride : bytes.strides) stride *= view.item_bytes();
  bytes.strides.push_back(1);
  return bytes;
}

}  // namespace

Dims memory_order(const Layout& layout) {
  Dims moving;
  for (int dim = 0; dim < layout.rank(); ++dim) {
    if (layout.sizes[dim] > 1 && layout.strides[dim] != 0) moving.push_back(dim);
  }
  const Dims sorted = pick(moving, stride_order(pick(layout.strides, moving)));
  Dims order = range(0, layout.rank());
  for (int i = 0; i < length(moving); ++i) order[moving[i]] = sorted[i];
  return order;
}

Value Storage::contents(DType preferred) {
  if (contents_) return contents_;
  const DType dtype = slot_.bytes % size_of(preferred) == 0 ? preferred : DType::U8;
  const int64_t count = slot_.bytes / size_of(dtype);
  return contents_ = input_ >= 0 ? ir::input(*graph_, input_, dtype, count, slot_.changing)
                                 : broadcast(constant(*graph_, dtype, 0), {count});
}

Value constrain(Value x, const ir::Sharding& sharding) {
  const auto constraint = std::make_shared<ir::ShardingConstraint>(sharding.interned());
  return result(extern_call(x.graph(), constraint, {x}, 1), 0, x.dtype(), x.shape());
}

void Storage::shard(const Layout& view, const ir::Sharding& wanted) {
  slot_.sharding = sharding_of_storage(view, wanted, slot_.bytes);
  recent_ = {};
  contents_ = constrain(reshape(elements(wanted.dtype), slot_.sharding->shape()), *slot_.sharding);
}

void Storage::inherit_sharding(const Layout& view, const Storage& model, const Layout& its_view) {
  if (!has_mesh_ || !is_on_a_mesh(model.sharding()) || slot_.sharding != nullptr ||
      view.numel() == 0 || !is_made_as(view) || view.sizes != its_view.sizes)
    return;
  if (std::optional<ir::Sharding> wanted = sharding_of_view(its_view, *model.sharding())) {
    wanted->dtype = *trace::ir_type(view.dtype);
    slot_.sharding = sharding_of_storage(view, *wanted, slot_.bytes);
  } else if (view == its_view && slot_.bytes == model.slot_.bytes) {
    slot_.sharding = model.sharding();  // As `deepcopy` copies a storage's bytes.
  }
}

Value Storage::elements(DType dtype) {
  const Value all = contents(dtype);
  return all.dtype() == dtype ? all : bitcast(reshape(all, {all.numel()}), dtype);
}

Offset Storage::settle(Offset offset) {
  return offset.param < 0 || params_->varies(offset.param) ? offset
                                                           : Offset{params_->fix(offset.param)};
}

Value Storage::read(const Layout& view, Offset offset) {
  const DType dtype = *trace::ir_type(view.dtype);
  if (view.numel() == 0) return broadcast(constant(*graph_, dtype, 0), view.sizes);
  offset = settle(offset);
  if (recent_.view != nullptr && recent_.offset == offset && *recent_.view == view)
    return recent_.value;
  if (slot_.bytes % size_of(dtype) != 0) {
    const int64_t start = offset.param < 0 ? offset.known : params_->fix(offset.param);
    const Value bytes = read(as_bytes(view), {start * size_of(dtype)});
    recent_ = {};
    return reshape(bitcast(bytes, dtype), view.sizes);
  }
  const Dims order = memory_order(view);
  Value value = read_moves(elements(dtype), moves_of(view, order, has_mesh_), offset, *params_);
  value = broadcast(permute(reshape(value, pick(distinct_sizes(view), order)), inverse(order)),
                    view.sizes);
  recent_ = {&view, offset, value};
  return value;
}

// An indexed write through a view gives the view's old contents with some elements scattered in.
// Only those need to be written.
bool Storage::scatter_in_place(const Layout& view, Offset offset, Value value) {
  ir::Values scatters;
  Value old = unshaped(value);
  for (; old.node().op == ir::Op::Scatter; old = operand_of(old, 0)) scatters.push_back(old);
  if (scatters.empty() || view.numel() * view.item_bytes() >= slot_.bytes ||
      slot_.bytes % view.item_bytes() != 0 || distinct_sizes(view) != view.sizes)
    return false;
  Layout seen = view;
  if (old.shape() != view.sizes) {
    if (!is_row_major(view)) return false;
    seen = {view.dtype, old.shape(), row_major_strides(old.shape())};
  }
  if (!is_same_view(unshaped(old), unshaped(read(view, offset)))) return false;

  Dims dims = memory_order(seen);
  llvm::erase_if(dims, [&](int64_t dim) { return seen.sizes[dim] == 1; });
  Value all = elements(value.dtype());
  std::optional<Region> region = find_region(moves_of(seen, dims), offset, all.numel(), *params_);
  if (region && product(region->shape) != all.numel()) region.reset();
  for (const Value& scatter : reversed(scatters))
    all = scatter_through(all, scatter, seen, dims, region, offset.known);
  contents_ = all;
  return true;
}

void Storage::write(const Layout& view, Offset offset, Value value) {
  if (view.numel() == 0) return;
  offset = settle(offset);
  const bool is_done = scatter_in_place(view, offset, value);
  recent_ = {};
  if (is_done) return;
  if (slot_.bytes % view.item_bytes() != 0) {
    const int64_t start = offset.param < 0 ? offset.known : params_->fix(offset.param);
    const Value bytes = bitcast(reshape(value, joined(view.sizes, Dims{1})), DType::U8);
    write(as_bytes(view), {start * view.item_bytes()}, bytes);
    recent_ = {};
    return;
  }
  const Dims order = memory_order(view);
  const Moves moves = moves_of(view, order, has_mesh_);
  // Where several elements share one place, the last one stays.
  Box distinct = Box::whole(distinct_sizes(view));
  for (int dim = 0; dim < view.rank(); ++dim)
    distinct.starts[dim] = view.sizes[dim] - distinct.sizes[dim];
  const Value ordered = permute(slice(value, distinct), order);
  const bool covers = offset.param < 0 && ordered.node().bytes() == slot_.bytes &&
                      moves.strides == row_major_strides(moves.sizes);
  if (covers) {
    contents_ = ordered;
    if (distinct.sizes == view.sizes) recent_ = {&view, {}, value};
  } else {
    contents_ = write_moves(elements(value.dtype()), moves, offset, reshape(ordered, moves.sizes),
                            *params_);
  }
}

}  // namespace lazuli::lower
