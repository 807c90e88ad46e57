// All that knows format 1. Its plans were lists of launches, each split for one number of threads,
// and become trees that keep that split. Its index and its kernels are as they are today.
#include "package/format_1.h"

#include "base/serialize.h"

namespace lazuli::package {
namespace {
namespace stored {

// clang-format off
#define FIELDS(...) auto fields() { return std::tie(__VA_ARGS__); }
using Indices = std::vector<int32_t>;

struct Move { int64_t param = 0, bytes = 0; FIELDS(param, bytes) };  // A param of -1 is the band.
struct Place {
  uint8_t base = 0; int32_t index = 0; int64_t offset = 0; std::vector<Move> moves;
  FIELDS(base, index, offset, moves)
};
struct Staged {
  int32_t place = 0, kernel = 0, element_bytes = 0; bool written = false;
  FIELDS(place, kernel, element_bytes, written)
};
struct Loop {
  int32_t kernel = 0; Words extents; std::vector<Place> places; Words strides, numbers;
  int64_t rows_per_call = INT64_MAX; std::vector<Staged> staged; Indices streamed;
  FIELDS(kernel, extents, places, strides, numbers, rows_per_call, staged, streamed)
};
struct Cut { int64_t size = 1, parts = 1, unit = 1; FIELDS(size, parts, unit) };
struct Sweep { Loop loop; Cut rows, columns; FIELDS(loop, rows, columns) };
struct Axes { Words extents, a, b; int64_t count = 1; FIELDS(extents, a, b, count) };
struct Chunk { int64_t end = 0, length = 0; FIELDS(end, length) };
struct Depth {
  std::vector<plan::Segment> segments; std::vector<Chunk> chunks; int64_t a_step = 0, b_step = 0;
  FIELDS(segments, chunks, a_step, b_step)
};
struct Packing {
  Loop loop; Indices panel; Axes batches; Cut panels;
  int64_t lanes = 0, row_bytes = 0, panel_bytes = 0; bool transforms = false;
  FIELDS(loop, panel, batches, panels, lanes, row_bytes, panel_bytes, transforms)
};
struct Weight {
  Place place; Packing packing; Words recipe;
  int64_t uses = 0, spare_bytes = 0, source_begin = 0, source_end = 0; bool replaces_input = false;
  FIELDS(place, packing, recipe, uses, spare_bytes, source_begin, source_end, replaces_input)
};
struct Blocks {
  Indices kernels; std::vector<Place> places; Words column_steps; std::vector<Axes> rows;
  Words literals;
  FIELDS(kernels, places, column_steps, rows, literals)
};
struct Tasks { int64_t parts = 1; Cut groups; int64_t blocks = 1; FIELDS(parts, groups, blocks) };
struct Chunked {
  Packing packing; Loop transform;
  int64_t channels = 0, blocks = 1, panel_at = 0, points_at = 0, point_bytes = 0, staging_at = 0;
  FIELDS(packing, transform, channels, blocks, panel_at, points_at, point_bytes, staging_at)
};
struct Product {
  Place a, b; Axes batches, rows; Cut panels;
  int64_t column_step = 0, lanes = 0, sums_row_bytes = 0; bool few_rows = false; Indices tiles;
  int64_t fetched_bytes = 0; bool a_is_dense = false, b_is_dense = false; int32_t weight = -1;
  std::optional<Depth> in_place; std::optional<Packing> packing; std::optional<Chunked> chunked;
  Depth packed; Tasks tasks_if_packed, tasks; Loop epilogue; Indices sums;
  int64_t panel_at = 0, staging_at = 0, tile_rows = 6, matrix_words = 0, rows_at_once = 0;
  int64_t panels_at_once = 1; std::optional<Blocks> blocks;
  FIELDS(a, b, batches, rows, panels, column_step, lanes, sums_row_bytes, few_rows, tiles,
         fetched_bytes, a_is_dense, b_is_dense, weight, in_place, packing, chunked, packed,
         tasks_if_packed, tasks, epilogue, sums, panel_at, staging_at, tile_rows, matrix_words,
         rows_at_once, panels_at_once, blocks)
};
struct Side { uint8_t kind = 0; int64_t size = 1; FIELDS(kind, size) };  // Fixed, rows or columns.
struct Multiply {
  Blocks blocks; Words a_rows, row_table;
  int64_t a_step = 0, b_step = 0, lanes = 0, element_bytes = 0;
  FIELDS(blocks, a_rows, row_table, a_step, b_step, lanes, element_bytes)
};
struct Step {
  std::variant<Loop, Multiply> work; std::vector<Side> sides; Words moves; Indices in_scratch;
  bool on_diagonal = false;
  FIELDS(work, sides, moves, in_scratch, on_diagonal)
};
struct Region {
  Words batches; int32_t independent = 0, dealing = 0; Cut rows;
  int64_t columns = 0, column_block = 0; bool triangular = false; std::vector<Place> bounds;
  Words bound_moves; std::vector<Step> first, each, last; int64_t zeroed_bytes = 0, staging_at = 0;
  FIELDS(batches, independent, dealing, rows, columns, column_block, triangular, bounds,
         bound_moves, first, each, last, zeroed_bytes, staging_at)
};
struct Copy { Place from, to; Cut bytes; FIELDS(from, to, bytes) };
struct Call { int32_t number = 0; std::vector<Place> operands, results; FIELDS(number, operands, results) };
struct Check { Place failed; FIELDS(failed) };
struct Guard { Place flags; int64_t bytes = 0; bool if_any = true; FIELDS(flags, bytes, if_any) };
struct Launch {
  std::string name; std::variant<Sweep, Product, Copy, Call, Check, Region> work;
  int32_t threads = 1; std::optional<Guard> guard; int32_t merged = 0;
  FIELDS(name, work, threads, guard, merged)
};
struct Bands { int32_t begin = 0, end = 0; int64_t count = 1; FIELDS(begin, end, count) };
struct Plan {
  std::vector<Launch> launches; std::vector<Weight> weights;
  int32_t inputs = 0, outputs = 0, kernels = 0;
  int64_t arena_bytes = 0, scratch_bytes = 0, spare_bytes = 0; std::vector<Bands> bands;
  FIELDS(launches, weights, inputs, outputs, kernels, arena_bytes, scratch_bytes, spare_bytes, bands)
};
struct Schedule {
  int32_t signature = 0, threads = 1; Plan plan; Indices kernels;
  std::vector<Binding> inputs, outputs; Indices weights;  // -1 for one that each run packs.
  FIELDS(signature, threads, plan, kernels, inputs, outputs, weights)
};
struct Code {
  std::vector<plan::Image> images; std::vector<Schedule> schedules;
  FIELDS(images, schedules)
};
#undef FIELDS
// clang-format on

}  // namespace stored

using plan::Gemm;
using plan::Node;
using plan::Place;
using plan::position_at;
using plan::Seq;
using plan::seq_of;
using plan::Span;

void require(bool holds) {
  if (!holds) throw Malformed("a plan contradicts itself");
}

auto& at(auto& items, int64_t index) {
  require(index >= 0 && index < std::ssize(items));
  return items[index];
}

// Damaged numbers may overflow. They only have to leave the reading of the file defined.
int64_t times(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) * b); }
int64_t plus(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) + b); }

// Bands were never inside anything, so theirs is the counter of the outermost For.
Place place_of(const stored::Place& old) {
  static_assert(position_at(0) == -1);
  require(old.base <= Place::Params);
  Place place{static_cast<Place::Base>(old.base), old.index, old.offset};
  for (const auto [param, bytes] : old.moves) place.moves.push_back({param, bytes});
  return place;
}

std::vector<Place> places_of(const std::vector<stored::Place>& old) {
  std::vector<Place> places(old.size());
  std::ranges::transform(old, places.begin(), place_of);
  return places;
}

plan::Cut cut_of(const stored::Cut& old) { return {old.size, old.parts, old.unit}; }
plan::Axes axes_of(const stored::Axes& old) { return {old.extents, old.a, old.b, old.count}; }

plan::Nest nest_of(const stored::Loop& old, const stored::Indices& own = {}) {
  require(old.extents.size() >= 2);
  plan::Nest nest{old.kernel,        old.extents, places_of(old.places), old.strides, old.numbers,
                  old.rows_per_call, {},          old.streamed};
  for (const auto [place, kernel, bytes, written] : old.staged)
    nest.staged.push_back({place, kernel, bytes, written});
  for (const int32_t place : own) at(nest.places, place).base = Place::Own;
  return nest;
}

plan::Loop whole_loop(plan::Nest nest) {
  const plan::Cut rows{
      std::accumulate(nest.extents.begin(), nest.extents.end() - 1, int64_t{1}, times)};
  const plan::Cut columns{nest.columns()};
  return {std::move(nest), rows, columns};
}

plan::Depth depth_of(const stored::Depth& old) {
  plan::Depth depth{old.segments, {}, old.a_step, old.b_step};
  for (const auto [end, length] : old.chunks) depth.chunks.push_back({end, length});
  return depth;
}

plan::Packing packing_of(const stored::Packing& old) {
  return {nest_of(old.loop, old.panel),
          old.transforms ? plan::Axes::single(1, 0, 0) : axes_of(old.batches),
          cut_of(old.panels),
          old.lanes,
          old.row_bytes,
          old.panel_bytes,
          old.transforms ? old.batches.count : 1};
}

plan::For parallel_for(int64_t size, int64_t block, int64_t unit, int64_t parts, Seq body) {
  return {{Span::whole(size), block, unit, 1, true}, {}, std::move(body), parts};
}

// All but how it reads its right operand.
Gemm gemm_of(const stored::Product& old, const stored::Tasks& tasks) {
  require(old.panels.unit > 0);
  Gemm gemm{
      .a = place_of(old.a),
      .b = place_of(old.b),
      .batches = axes_of(old.batches),
      .rows = axes_of(old.rows),
      .columns = old.panels.size,
      .column_step = old.column_step,
      .panel_columns = old.panels.unit,
      .kernels = {old.blocks ? old.blocks->kernels : old.tiles, old.lanes, old.few_rows,
                  old.tile_rows, old.matrix_words, old.rows_at_once, old.panels_at_once},
      .sums_row_bytes = old.sums_row_bytes,
      .prefetch = {old.a_is_dense && !old.few_rows, old.b_is_dense && !old.few_rows, false,
                   old.fetched_bytes},
      .tasks = {tasks.parts, {old.panels.size, tasks.groups.parts, old.panels.unit}, tasks.blocks}};
  if (old.packing) {
    require(old.packing->row_bytes > 0);
    gemm.panel_bytes = old.packing->panel_bytes;
    gemm.panel_steps = gemm.panel_bytes / old.packing->row_bytes;
  }
  if (old.blocks) {
    Gemm::InRegisters fused{
        places_of(old.blocks->places), old.blocks->column_steps, {}, old.blocks->literals};
    for (const stored::Axes& rows : old.blocks->rows) fused.rows.push_back(axes_of(rows));
    gemm.epilogue = std::move(fused);
  } else {
    gemm.epilogue = nest_of(old.epilogue, old.sums);
  }
  return gemm;
}

Gemm packed_gemm(const stored::Product& old, Place panels) {
  Gemm gemm = gemm_of(old, old.tasks_if_packed);
  gemm.b = std::move(panels);
  int64_t step = times(old.panels.parts, gemm.panel_bytes);
  for (int axis = length(gemm.batches.extents) - 1; axis >= 0; --axis) {
    at(gemm.batches.b, axis) = step;
    step = times(step, gemm.batches.extents[axis]);
  }
  gemm.column_step = gemm.panel_bytes / gemm.panel_columns;
  gemm.depth = depth_of(old.packed);
  gemm.prefetch.b_is_dense = true;
  gemm.prefetch.next_chunk = gemm.depth.chunks.size() > 1;
  return gemm;
}

Gemm unpacked_gemm(const stored::Product& old) {
  Gemm gemm = gemm_of(old, old.tasks);
  gemm.depth = depth_of(old.in_place ? *old.in_place : old.packed);
  if (old.few_rows) gemm.depth.b_step = old.column_step;
  require(old.lanes > 0 && (old.few_rows || old.packing));
  if (!old.few_rows && (!old.in_place || gemm.columns % old.lanes != 0)) {
    gemm.repack = {packing_of(*old.packing), depth_of(old.packed),
                   old.in_place ? times(plus(old.panels.parts, -1), old.panels.unit) : 0};
  }
  return gemm;
}

// Its scratch memory held the sums, the taps and the points. The sums now come last, so that the
// taps can start as zeros. Winograd never ran in bands, so its Fors are the outermost.
plan::For chunked_gemm(const stored::Product& old) {
  constexpr int kPanels = 0, kRows = 1, kChunks = 2;
  constexpr int64_t kFloat = 4;
  const stored::Chunked& chunked = *old.chunked;
  const stored::Packing& packing = chunked.packing;
  Gemm gemm = gemm_of(old, {});
  require(chunked.channels > 0 && old.batches.count > 0 && old.lanes > 0 && chunked.panel_at >= 0);
  const int64_t depth = times(packing.batches.count, chunked.channels);
  const auto moved = [&](int64_t offset) { return plus(offset, -chunked.panel_at); };
  const Span panel = Span::block_at(kPanels, gemm.columns);

  plan::Loop copying = whole_loop(nest_of(packing.loop, packing.panel));
  for (Place& place : copying.nest.places) {
    if (place.base == Place::Own) {
      place.base = Place::Scratch;
      place.moves.push_back({position_at(kPanels), -kFloat});
    } else {
      place.moves.push_back({position_at(kChunks), at(packing.batches.b, 0) / chunked.channels});
    }
  }
  copying.window = {Span::whole(copying.rows.size), panel, {}};
  plan::Loop transform = whole_loop(nest_of(chunked.transform));
  for (Place& place : transform.nest.places) place = {Place::Scratch, 0, moved(place.offset)};

  Place next = gemm.b;
  next.offset = plus(next.offset, times(gemm.panel_columns, gemm.column_step));
  next.moves.insert(next.moves.end(),
                    {{position_at(kPanels), gemm.column_step},
                     {position_at(kChunks), packing.panel_bytes / chunked.channels}});
  gemm.partial = {{Place::Scratch, 0, moved(chunked.staging_at)},
                  chunked.panel_at / old.batches.count,
                  std::move(next),
                  old.b_is_dense ? packing.panel_bytes : 0};
  gemm.prefetch = {.row_bytes = times(chunked.channels, old.packed.a_step)};
  gemm.depth = plan::Depth::single(chunked.channels, old.packed.a_step, packing.row_bytes);
  gemm.a.moves.push_back({position_at(kChunks), old.packed.a_step});
  gemm.b = {Place::Scratch, 0, moved(chunked.points_at)};
  at(gemm.batches.b, length(gemm.batches.b) - 1) = chunked.point_bytes;
  gemm.column_step = 0;
  gemm.window = {Span::block_at(kRows, old.rows.count), panel, Span::block_at(kChunks, depth)};

  plan::For chunks{{Span::whole(depth), chunked.channels, chunked.channels},
                   {},
                   seq_of(std::move(copying), std::move(transform), std::move(gemm))};
  plan::Alloc alloc{chunked.staging_at, old.panels.size % old.lanes != 0 ? packing.panel_bytes : 0,
                    seq_of(std::move(chunks))};
  plan::For rows = parallel_for(old.rows.count, plan::kMaxBlockRows, plan::kTileRows,
                                chunked.blocks, seq_of(std::move(alloc)));
  return parallel_for(old.panels.size, old.panels.unit, old.panels.unit, old.panels.parts,
                      seq_of(std::move(rows)));
}

// Attention. It never ran in bands either, so its Fors are one for each batch axis from the
// outermost on, then the rows and the columns.
class RegionReader {
 public:
  explicit RegionReader(const stored::Region& old) : old_(old), rows_(length(old.batches)) {}

  [[nodiscard]] Node tree() const {
    // The rank of a tensor was at most 64.
    require(old_.independent > 0 && old_.independent <= rows_ && rows_ <= 64);
    plan::For columns{
        {Span::whole(old_.columns), old_.column_block, plan::kTileRows}, {}, steps(old_.each, 2)};
    if (old_.triangular) columns.turns.span.end = Span::block_at(rows_, 0).end;
    if (!old_.bounds.empty()) {
      std::vector<Place> bounds = places_of(old_.bounds);
      add_moves(bounds, old_.bound_moves, 1);
      columns.hull = {at(bounds, 0), at(bounds, 1), Span::length_at(rows_, 0).end,
                      at(old_.bound_moves, 2 * rows_), at(old_.bound_moves, 2 * rows_ + 1)};
    }
    plan::Alloc alloc{old_.staging_at, old_.zeroed_bytes, steps(old_.first, 1)};
    alloc.body.push_back({std::move(columns)});
    std::ranges::move(steps(old_.last, 1), std::back_inserter(alloc.body));
    Span own = Span::whole(old_.rows.size);
    own.begin.moves = {{position_at(old_.dealing), old_.rows.unit}};
    Node node{
        plan::For{{std::move(own), old_.rows.unit, old_.rows.unit, at(old_.batches, old_.dealing)},
                  {},
                  seq_of(std::move(alloc))}};
    for (int axis = rows_ - 1; axis >= 0; --axis) {
      plan::For around =
          parallel_for(old_.batches[axis], 1, 1, old_.batches[axis], seq_of(std::move(node)));
      around.turns.parallel = axis < old_.independent;
      node = {std::move(around)};
    }
    return node;
  }

 private:
  // `inner` counts the Fors around them that are not of batches.
  void add_moves(std::vector<Place>& places, const Words& moves, int inner) const {
    for (int axis = 0; axis < rows_ + inner; ++axis) {
      for (int i = 0; i < length(places); ++i) {
        const int64_t bytes = at(moves, axis * std::ssize(places) + i);
        if (bytes != 0) places[i].moves.push_back({position_at(axis), bytes});
      }
    }
  }

  [[nodiscard]] Seq steps(const std::vector<stored::Step>& all, int inner) const {
    Seq nodes;
    for (const stored::Step& step : all) {
      const auto* loop = std::get_if<stored::Loop>(&step.work);
      std::vector<Place> places = places_of(
          loop != nullptr ? loop->places : std::get<stored::Multiply>(step.work).blocks.places);
      add_moves(places, step.moves, inner);
      for (const int32_t place : step.in_scratch) at(places, place).base = Place::Scratch;
      plan::Window window;
      for (int i = 0; i < 3; ++i) {
        const auto [kind, size] = at(step.sides, i);
        window.push_back(kind == 0 ? Span::whole(size) : Span::length_at(rows_ + kind - 1, size));
      }
      if (step.on_diagonal)
        window[0].begin = {.offset = 1,
                           .moves = {{position_at(rows_), 1}, {position_at(rows_ + 1), -1}}};
      if (loop == nullptr) {
        nodes.push_back({multiply(std::get<stored::Multiply>(step.work), std::move(places),
                                  std::move(window))});
        continue;
      }
      plan::Loop leaf = whole_loop(nest_of(*loop));
      leaf.nest.places = std::move(places);
      if (step.sides[2].kind == 0) window[2] = {};
      leaf.window = std::move(window);
      nodes.push_back({std::move(leaf)});
    }
    return nodes;
  }

  // The operands are the last two places.
  static Gemm multiply(const stored::Multiply& old, std::vector<Place> places,
                       plan::Window window) {
    const auto rows = [&](const Words& offsets) {
      return plan::Axes::single(window[0].size, offsets.size() > 1 ? offsets[1] : 0, 0);
    };
    Gemm gemm{.a = at(places, length(places) - 2),
              .b = places.back(),
              .batches = plan::Axes::single(1, 0, 0),
              .rows = rows(old.a_rows),
              .depth = plan::Depth::single(window[2].size, old.a_step, old.b_step),
              .columns = window[1].size,
              .column_step = old.element_bytes,
              .panel_columns = times(length(old.blocks.kernels), old.lanes),
              .kernels = {.by_vectors = old.blocks.kernels,
                          .lanes = old.lanes,
                          .panels_at_once = window[1].size}};
    places.resize(places.size() - 2);
    gemm.epilogue = Gemm::InRegisters{
        std::move(places), old.blocks.column_steps, {rows(old.row_table)}, old.blocks.literals};
    gemm.window = std::move(window);
    return gemm;
  }

  const stored::Region& old_;
  int rows_;  // The depth of the For over them.
};

class ScheduleReader {
 public:
  explicit ScheduleReader(const stored::Schedule& old) : old_(old) {}

  Schedule read() {
    const stored::Plan& plan = old_.plan;
    result_ = {old_.signature,
               old_.threads,
               {.inputs = plan.inputs,
                .outputs = plan.outputs,
                .kernels = plan.kernels,
                .arena_bytes = plan.arena_bytes,
                .spare_bytes = plan.spare_bytes},
               old_.kernels,
               old_.inputs,
               old_.outputs};
    require(plan.weights.size() == old_.weights.size());
    for (int i = 0; i < length(plan.weights); ++i) {
      weights_.push_back(old_.weights[i] == -1 ? -1 : length(result_.weights));
      if (weights_.back() >= 0) result_.weights.push_back(old_.weights[i]);
      if (weights_.back() < 0)
        result_.plan.spare_bytes = std::max(result_.plan.spare_bytes, plan.weights[i].spare_bytes);
    }
    int next = 0;
    for (const stored::Bands& bands : plan.bands) {
      require(next <= bands.begin && bands.begin < bands.end);
      add_launches(next, bands.begin, result_.plan.body);
      plan::For loop{{Span::whole(bands.count)}};
      add_launches(bands.begin, next = bands.end, loop.body);
      result_.plan.body.push_back({std::move(loop)});
    }
    add_launches(next, length(plan.launches), result_.plan.body);
    return std::move(result_);
  }

 private:
  void add_launches(int begin, int end, Seq& nodes) {
    while (begin < end) {
      const int32_t merged = at(old_.plan.launches, begin).merged;
      require(merged >= 0 && merged < plan::kMaxPar);
      plan::Par par;
      for (int i = 0; i <= merged; ++i)
        (merged > 0 ? par.body : nodes).push_back(guarded(at(old_.plan.launches, begin++)));
      if (merged > 0) nodes.push_back({std::move(par)});
    }
  }

  Node guarded(const stored::Launch& old) {
    result_.plan.names.push_back(old.name);
    threads_ = old.threads;
    Node node = std::visit([&](const auto& work) { return node_of(work); }, old.work);
    if (!old.guard) return node;
    plan::If choice{place_of(old.guard->flags), old.guard->bytes};
    (old.guard->if_any ? choice.otherwise : choice.body).push_back(std::move(node));
    return {std::move(choice)};
  }

  [[nodiscard]] Node launch(Node node) const {
    node.launch = length(result_.plan.names) - 1;
    node.threads = threads_;
    return node;
  }

  [[nodiscard]] Node node_of(const stored::Sweep& old) const {
    return launch({plan::Loop{nest_of(old.loop), cut_of(old.rows), cut_of(old.columns)}});
  }
  [[nodiscard]] Node node_of(const stored::Copy& old) const {
    return launch({plan::Copy{place_of(old.from), place_of(old.to), cut_of(old.bytes)}});
  }
  [[nodiscard]] Node node_of(const stored::Check& old) const {
    return launch({plan::Check{place_of(old.failed)}});
  }
  [[nodiscard]] Node node_of(const stored::Region& old) const {
    return launch(RegionReader(old).tree());
  }
  static Node node_of(const stored::Call& /*old*/) { throw Malformed("a plan calls PyTorch"); }

  [[nodiscard]] Node node_of(const stored::Product& old) const {
    if (old.weight >= 0 && at(weights_, old.weight) >= 0)
      return launch({packed_gemm(old, {Place::Packed, weights_[old.weight]})});
    if (old.chunked) return launch({chunked_gemm(old)});
    if (!old.packing || !old.packing->transforms) return launch({unpacked_gemm(old)});
    return {seq_of(launch({plan::Pack{packing_of(*old.packing), {Place::Spare}}}),
                   launch({packed_gemm(old, {Place::Spare})}))};
  }

  const stored::Schedule& old_;
  Schedule result_;
  stored::Indices weights_;  // What each is in the result, or -1.
  int32_t threads_ = 1;      // Of the launch at hand.
};

}  // namespace

Code read_format_1(std::string_view bytes) {
  stored::Code old = deserialize<stored::Code>(bytes);
  Code code{std::move(old.images)};
  for (const stored::Schedule& schedule : old.schedules)
    code.schedules.push_back(ScheduleReader(schedule).read());
  return code;
}

}  // namespace lazuli::package
