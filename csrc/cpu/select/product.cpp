// Chooses how a product reads its right operand, how its sum is cut to fit the caches, and how its
// tiles are shared among threads.
#include "cpu/select/selector.h"
#include "loops/winograd.h"

namespace lazuli::cpu {
namespace {

using loops::Access;
using loops::Nest;
using loops::Role;
using plan::kTileRows;

static_assert(kTileRows == Target::kTileRows);

// Packing a panel from main memory costs about what multiplying 20 rows by it does.
constexpr int64_t kRowsWorthPacking = 512;

plan::Axes axes_of(const Nest& nest, Role role) {
  plan::Axes axes;
  for (int axis = 0; axis < nest.axes(); ++axis) {
    if (nest.roles[axis] != role) continue;
    axes.extents.push_back(nest.extents[axis]);
    axes.a.push_back(nest.accesses[0].strides[axis] * size_of(nest.accesses[0].dtype));
    axes.b.push_back(nest.accesses[1].strides[axis] * size_of(nest.accesses[1].dtype));
  }
  if (axes.extents.empty()) return {{1}, {0}, {0}};
  axes.count = product(axes.extents);
  return axes;
}

// No chunk is longer than `most`. If `unit` divides the last axis, it divides every segment.
plan::Depth in_chunks(const plan::Axes& axes, int64_t most, int64_t unit = 1) {
  plan::Depth depth{.a_step = axes.a.back(), .b_step = axes.b.back()};
  const int64_t run = axes.extents.back();
  const int64_t piece = round_up(ceil_div(run, ceil_div(run, most / unit * unit)), unit);
  for (int64_t k = 0; k < axes.count;) {
    const int64_t size = std::min(piece, run - k % run);
    if (depth.chunks.empty() || depth.chunks.back().length + size > most)
      depth.chunks.push_back({});
    depth.segments.push_back({axes.offset(axes.a, k), axes.offset(axes.b, k), size});
    depth.chunks.back() = {length(depth.segments), depth.chunks.back().length + size};
    k += size;
  }
  return depth;
}

// The same for axes that count groups and then their words. The left operand steps by groups.
plan::Depth in_chunks_of_groups(const plan::Axes& axes, int64_t most) {
  const int64_t words = axes.extents[1];
  plan::Depth depth = in_chunks({{axes.extents[0]}, {axes.a[0]}, {axes.b[0]}, axes.extents[0]},
                                ceil_div(most, words));
  for (plan::Segment& segment : depth.segments) segment.length *= words;
  for (plan::Depth::Chunk& chunk : depth.chunks) chunk.length *= words;
  return depth;
}

std::vector<int32_t> accesses_of(const Nest& nest, int variable) {
  std::vector<int32_t> positions;
  for (int i = 0; i < length(nest.accesses); ++i) {
    if (nest.accesses[i].variable == variable) positions.push_back(i);
  }
  return positions;
}

class ProductSelector {
 public:
  ProductSelector(Selector& s, const loops::Statement& statement)
      : s(s),
        statement_(statement),
        work_(*statement.product),
        a_(work_.operands.accesses[0]),
        b_(work_.operands.accesses[1]),
        depth_(axes_of(work_.operands, loops::kDepth)),
        p{.a = s.place(a_),
          .b = s.place(b_),
          .batches = axes_of(work_.operands, loops::kBatch),
          .rows = axes_of(work_.operands, loops::kRow)} {
    const int64_t columns = work_.operands.extents.back();
    const int64_t width = s.target.panel(a_.dtype);
    p.panels = {columns, ceil_div(columns, width), width};
    p.column_step = b_.strides.back() * size_of(b_.dtype);
    p.lanes = s.target.lanes(a_.dtype);
    p.sums_row_bytes = width * size_of(a_.dtype);
    panel_bytes_ = depth_.count * width * size_of(b_.dtype);
    a_bytes_ = p.batches.count * p.rows.count * depth_.count * size_of(a_.dtype);
    if (work_.winograd_tile != 0 && depth_.extents.size() == 1)
      chunk_ = winograd_chunk(work_.winograd_tile, p.rows.count, depth_.count, columns, s.target);
  }

  void run() {
    p.few_rows = work_.winograd_tile == 0 && work_.coding == ir::Coding::None &&
                 packing_is_wasted() && depth_.a.back() == size_of(a_.dtype) &&
                 depth_.b.back() == size_of(b_.dtype) && depth_.extents.back() >= p.lanes;
    if (p.few_rows) {
      p.in_place = in_chunks(depth_, depth_.count);
      request_tile(TileKernel::kFewRows);
      narrow_panels();
    } else {
      choose_matrices();
      choose_panels();
    }
    choose_fetches();
    add_epilogue();
    if (chunk_ > 0) {
      p.chunked = select_chunked(s, work_, p, chunk_);
      p.chunked->resumes = resumes_;
    }
    share();
    lay_out_scratch();
    const int64_t points = p.batches.count * depth_.count * p.panels.size;
    s.note().flops = 2 * terms_per_step() * static_cast<double>(work_.operands.points());
    s.note().bytes = static_cast<double>(work_.operands.reach(a_) * size_of(a_.dtype) +
                                         points * size_of(b_.dtype));
    s.launch().work = std::move(p);
  }

 private:
  [[nodiscard]] bool b_is_constant() const { return s.program.variables[b_.variable].constant; }

  [[nodiscard]] double terms_per_step() const {
    if (work_.coding == ir::Coding::None) return work_.paired ? 2 : 1;
    const auto words = static_cast<double>(depth_.extents.back());
    return static_cast<double>(4 * left_words_per_word(work_.coding)) *
           (has_groups(work_.coding) ? (words - 1) / words : 1);
  }

  // Without packing, each sum ends with adding up a vector's lanes, which takes as long as some 50
  // steps of it. Packing at each run takes as long as ten rows, and a packed weight takes memory.
  [[nodiscard]] bool packing_is_wasted() const {
    constexpr int64_t kMostRows = 12;
    constexpr int64_t kDepthForEachRow = 8;
    constexpr int64_t kDepthOfAWeight = 512;
    if (b_is_constant() && s.target.has_packed_weights) return false;
    const int64_t rows = p.rows.count;
    const int64_t least_depth = b_is_constant() ? kDepthOfAWeight : kDepthForEachRow * rows;
    return rows <= s.target.few_rows() ||
           (rows <= kMostRows && depth_.extents.back() >= least_depth);
  }

  // A matrix instruction takes nearly as long for a part of its registers as for all. With this
  // share of them filled, it is still faster than vectors.
  void choose_matrices() {
    constexpr int64_t kSide = Target::kMatrixSide;
    constexpr int64_t kFewestRows = kSide / 2 - 1;
    constexpr int64_t kFewestWords = kSide / 4;
    if (!s.target.has_matrices || (!work_.paired && work_.coding == ir::Coding::None)) return;
    const bool grouped = has_groups(work_.coding);
    if (!grouped && depth_.a.back() != size_of(a_.dtype)) return;
    const int64_t run = depth_.extents.back() - (grouped ? 1 : 0);
    const int64_t halves = left_words_per_word(work_.coding);
    int64_t words = kSide / halves;
    while (run % words != 0) --words;
    if (p.rows.extents.back() < kFewestRows || words * halves < kFewestWords) return;
    p.matrix_words = words;
    p.tile_rows = 2 * kSide;
  }

  void request_tile(int vectors) {
    // Fetching ahead slows a product whose operand stays near the core from one run to the next.
    const bool fetches_ahead = p.few_rows && s.input_bytes > 8 * s.target.l2_bytes && is_b_dense();
    p.tiles.push_back(
        s.result.kernels.request(TileKernel{a_.dtype, b_.dtype, vectors, work_.paired,
                                            fetches_ahead, work_.coding, p.matrix_words > 0}));
  }

  [[nodiscard]] bool is_b_dense() const {
    return p.column_step == (p.chunked ? 9 : 1) * depth_.count * size_of(b_.dtype);
  }

  // Few rows cannot be shared out, but their kernel takes any number of columns.
  void narrow_panels() {
    const int64_t wanted = s.target.threads == 1 ? 1 : kTasksPerThread * s.target.threads / 2;
    while (p.panels.unit > p.lanes && p.batches.count * p.panels.parts < wanted) {
      p.panels.unit /= 2;
      p.panels.parts = ceil_div(p.panels.size, p.panels.unit);
      panel_bytes_ /= 2;
    }
  }

  void choose_panels() {
    // A chunk of the panel shares the cache with the rows of a, the sums and the next chunk.
    // Matrices read their rows of a twice, so these should stay in the first-level cache.
    constexpr int64_t kMatrixChunk = 256;
    const int64_t chunk = p.matrix_words > 0
                              ? kMatrixChunk
                              : std::max<int64_t>(64, s.target.l2_bytes / 8 / p.sums_row_bytes);
    // Rows of b that lie far apart may all fall into a few sets of the cache.
    constexpr int64_t kScatteredChunk = 128;
    const int64_t row_bytes = p.panels.unit * size_of(b_.dtype);
    // Far-apart rows of b are worth gathering only if several tiles will read them.
    const bool compact = std::abs(depth_.b.back()) <= 2 * row_bytes;
    if (work_.winograd_tile == 0 && p.matrix_words == 0 && p.column_step == size_of(b_.dtype) &&
        (compact || p.rows.count <= 4 * kTileRows || panel_bytes_ > s.target.l2_bytes)) {
      p.in_place = in_chunks(depth_, compact ? chunk : std::min(chunk, kScatteredChunk));
    }
    p.packed = packed_depth(chunk, true);
    if (chunk_ > 0 && !is_worth_keeping()) return;
    add_packing();
    // What runs only for unusual data is not worth a copy.
    const bool unusual = statement_.guard.variable >= 0 && statement_.guard.if_any;
    if (!b_is_constant() || (p.in_place && compact) || unusual) return;
    keep_packed();
    // A run must give the same bits before the weight has been packed as after. So either the
    // shorter chunks go on from one another, or both forms have the same chunks.
    resumes_ = p.packed.chunks.size() == 1;
    if (p.in_place && resumes_) {
      p.in_place->resumes = true;
    } else if (p.in_place) {
      // A single tile reads nothing twice, so its chunks need not stay in cache.
      const int64_t shared = p.rows.count <= kTileRows ? chunk : std::min(chunk, kScatteredChunk);
      p.in_place = in_chunks(depth_, shared);
      p.packed = packed_depth(shared, false);
    } else if (chunk_ > 0 && !resumes_) {
      p.packed = packed_depth(chunk_, true);
    }
  }

  // Unless it `coalesces`, the chunks end where those of the operand in place do.
  [[nodiscard]] plan::Depth packed_depth(int64_t chunk, bool coalesces) const {
    Nest packed = work_.operands;
    for (int64_t axis = packed.axes() - 1, stride = p.panels.unit; axis >= 0; --axis) {
      if (packed.roles[axis] != loops::kDepth) continue;
      packed.accesses[1].strides[axis] = stride;
      stride *= packed.extents[axis];
    }
    if (coalesces) packed.coalesce();
    const plan::Axes steps = axes_of(packed, loops::kDepth);
    plan::Depth depth = has_groups(work_.coding)
                            ? in_chunks_of_groups(steps, chunk)
                            : in_chunks(steps, chunk, std::max<int64_t>(p.matrix_words, 1));
    depth.b_step = p.panels.unit * size_of(b_.dtype);
    return depth;
  }

  // The loop packs one panel of one batch; for Winograd, of all its points.
  void add_packing() {
    Nest nest = work_.operands;
    nest.accesses.erase(nest.accesses.begin());
    for (int axis = nest.axes() - 1; axis >= 0; --axis) {
      if (nest.roles[axis] == loops::kBatch || nest.roles[axis] == loops::kRow)
        nest.fix_axis(axis, 0);
    }
    const Access from = nest.accesses.pop_back_val();
    Dims panel = nest.extents;
    panel.back() = p.panels.unit;
    const Access to{
        .variable = loops::kPanel, .dtype = from.dtype, .strides = row_major_strides(panel)};
    const int tile = work_.winograd_tile;
    if (tile != 0) {
      const int64_t point = p.panels.parts * panel_bytes_ / size_of(from.dtype);
      loops::winograd::transform(nest, loops::winograd::filter_matrix(tile), {from, work_.taps},
                                 {to, {(tile + 2) * point, point}});
    } else {
      nest.store(to, nest.load(from));
    }
    p.packing = select_packing(s, std::move(nest), p, p.batches, panel_bytes_);
    p.packing->transforms = tile != 0;
  }

  // A transform is up to four times the size of its filter. Beyond a share of the model's own size,
  // large ones are made again at each run.
  [[nodiscard]] bool is_worth_keeping() const {
    constexpr int64_t kAlwaysAffordable = 56 << 20;
    return b_is_constant() &&
           (chunk_ == 0 || s.transform_bytes + p.batches.count * p.panels.parts * panel_bytes_ <=
                               kAlwaysAffordable + s.input_bytes / 4);
  }

  void keep_packed() {
    const plan::Loop& loop = p.packing->loop;
    Words recipe{work_.winograd_tile, work_.taps[0], work_.taps[1],
                 size_of(b_.dtype),   p.panels.unit, length(loop.extents)};
    for (const Words* part : std::initializer_list<const Words*>{
             &loop.extents, &loop.strides, &p.batches.extents, &p.batches.b}) {
      recipe.insert(recipe.end(), part->begin(), part->end());
    }
    Words key = recipe;
    key.insert(key.end(), {p.b.index, p.b.offset, length(recipe)});
    for (const plan::Place::Move& move : p.b.moves) key.insert(key.end(), {move.param, move.bytes});
    std::vector<plan::Weight>& weights = s.result.plan.weights;
    const auto [entry, is_new] = s.weights.try_emplace(std::move(key), length(weights));
    if (is_new)
      describe_source(weights.emplace_back(plan::Weight{p.b, *p.packing, std::move(recipe)}));
    if (is_new && work_.winograd_tile != 0) s.transform_bytes += p.packing->bytes();
    p.weight = entry->second;
    ++weights[p.weight].uses;
  }

  void describe_source(plan::Weight& weight) const {
    const int64_t bytes = size_of(b_.dtype);
    weight.source_begin = p.b.offset;
    int64_t span = bytes;
    bool is_dense = true;
    Dims steps = b_.strides;
    for (int64_t& step : steps) step = std::abs(step) * bytes;
    const Dims order = stride_order(steps);
    for (const int64_t axis : reversed(order)) {
      const int64_t reach = (work_.operands.extents[axis] - 1) * steps[axis];
      is_dense &= reach == 0 ? work_.operands.roles[axis] == loops::kRow ||
                                   work_.operands.extents[axis] == 1
                             : steps[axis] == span;
      span += reach;
      if (b_.strides[axis] < 0) weight.source_begin -= reach;
    }
    weight.source_end = weight.source_begin + span;
    weight.replaces_input = is_dense && work_.winograd_tile == 0 && p.b.moves.empty() &&
                            span == s.program.variables[b_.variable].bytes;
  }

  [[nodiscard]] bool has_tiles_of_floats() const {
    return !p.few_rows && p.matrix_words == 0 && work_.coding == ir::Coding::None;
  }

  // Whether one call of a tile kernel can finish the sums of many tiles.
  [[nodiscard]] bool makes_whole_sums() const {
    return has_tiles_of_floats() && chunk_ == 0 && p.fetched_bytes == 0 &&
           p.packed.chunks.size() == 1 && (!p.in_place || p.in_place->chunks.size() == 1);
  }

  void add_epilogue() {
    Nest nest = statement_.nest;
    nest.coalesce();
    if (nest.axes() == 1) nest.insert_axis(0, 1, loops::kRow);
    const int64_t width = p.panels.unit;
    // One or two rows gain nothing from a kernel of their own.
    if (makes_whole_sums() && p.rows.count > 2 && p.panels.size % p.lanes == 0 &&
        fits_in_registers(nest)) {
      p.blocks = select_blocks(s, nest, {a_.dtype, b_.dtype, 0, work_.paired},
                               Dims{std::min(p.panels.size, width), p.panels.size % width});
      p.panels_at_once = widest_group();
      return;
    }
    // All widths at once: a later shape then finds its own among them.
    for (int vectors = 1; !p.few_rows && vectors <= s.target.panel_vectors(); ++vectors)
      request_tile(vectors);
    if (has_tiles_of_floats()) choose_calls(nest);
    const int outer = nest.axes();
    p.sums = accesses_of(nest, loops::kAccumulator);
    p.epilogue = select_loop(s, std::move(nest), outer, outer - 1);
  }

  // An epilogue streams best along long rows, unless it transposes.
  void choose_calls(Nest& epilogue) {
    // A tile's rows of this length leave most of the first-level cache to the operands.
    constexpr int64_t kWidestSums = 1024;
    // A call costs about ten steps. But between calls, what comes next is fetched.
    constexpr int64_t kStepsInACall = 512;
    const auto lies_across = [](const Access& access) {
      return access.is_memory() && access.strides.back() != 0 && access.strides.back() != 1;
    };
    if (makes_whole_sums() && std::ranges::none_of(epilogue.accesses, lies_across)) {
      p.panels_at_once = std::min(widest_group(), kWidestSums / p.sums_row_bytes);
      p.sums_row_bytes *= p.panels_at_once;
      for (const int32_t sums : accesses_of(epilogue, loops::kAccumulator)) {
        for (int axis = 0; axis + 1 < epilogue.axes(); ++axis)
          epilogue.accesses[sums].strides[axis] *= p.panels_at_once;
      }
    }
    const int64_t tiles =
        p.fetched_bytes > 0 || chunk_ > 0 ? 1 : kStepsInACall / (depth_.count * p.panels_at_once);
    p.rows_at_once = std::clamp(tiles * kTileRows, kTileRows, plan::kEpilogueRows);
  }

  void lay_out_scratch() {
    const int64_t held =
        p.packing && !p.packing->transforms ? ceil_div(p.panels.parts, p.tasks.groups.parts) : 0;
    const int64_t kept_rows = p.panels_at_once > 1 ? p.rows_at_once + 2 : plan::kMaxBlockRows;
    p.panel_at = p.blocks ? 0 : std::min(p.rows.count, kept_rows) * p.sums_row_bytes;
    p.staging_at = p.panel_at + round_up(held * panel_bytes_, plan::kLine);
    s.need_scratch(p.staging_at + std::max(p.epilogue.scratch_bytes(),
                                           p.packing ? p.packing->loop.scratch_bytes() : 0));

    if (p.packs_first()) {
      int64_t& spare =
          p.weight >= 0 ? s.result.plan.weights[p.weight].spare_bytes : s.result.plan.spare_bytes;
      spare = std::max(spare, p.packing->bytes());
    }
  }

  void choose_fetches() {
    const int64_t row_length = depth_.count * size_of(a_.dtype);
    p.a_is_dense = p.rows.a.back() == row_length && a_bytes_ > s.target.l2_bytes / 2;
    p.b_is_dense = is_b_dense();
    // The processor's own prefetcher gets no grip on short rows that lie far apart.
    if (depth_.extents.size() == 1 && depth_.a[0] == size_of(a_.dtype) &&
        row_length <= 16 * plan::kLine && p.rows.a.back() > 2 * row_length &&
        a_bytes_ > s.target.l2_bytes / 2) {
      p.fetched_bytes = row_length;
    }
  }

  void share() {
    const loops::ProductSize size{p.batches.count, p.rows.count, depth_.count, p.panels.size,
                                  a_.dtype};
    const int threads = threads_for(product_cycles(size, size_of(b_.dtype), s.target), s.target);
    // Threads that split the rows each read all of b, but keep their rows of a and of the result in
    // their own caches from one layer to the next.
    const int64_t panels = p.batches.count * p.panels.parts;
    const int64_t c_bytes = p.batches.count * p.rows.count * p.panels.size * size_of(a_.dtype);
    const bool batches_interleave = std::abs(p.rows.a.back()) > std::abs(p.batches.a.back());
    const bool by_rows = panels * panel_bytes_ < 2 * (a_bytes_ + c_bytes) &&
                         2 * p.rows.count >= plan::kEpilogueRows * std::max(threads, 2) &&
                         (p.batches.count == 1 || batches_interleave);
    p.tasks_if_packed = tasks(threads, by_rows, false);
    // Each thread that keeps to its rows would pack every panel for itself.
    const bool repacks = !p.in_place && p.panels.parts > 1;
    p.tasks = tasks(
        threads, by_rows && (!repacks || 2 * p.rows.count >= kRowsWorthPacking * threads), repacks);
    const auto count = [&](const plan::Product::Tasks& t) {
      return t.parts * p.batches.count * t.groups.parts * t.blocks;
    };
    s.launch().threads = static_cast<int32_t>(
        std::min<int64_t>(threads, std::max(count(p.tasks), count(p.tasks_if_packed))));
  }

  // A group shares the cache with the next one, and with a block of rows.
  [[nodiscard]] int64_t widest_group() const {
    return p.few_rows
               ? 1
               : std::clamp<int64_t>(3 * s.target.l2_bytes / 8 / panel_bytes_, 1, p.panels.parts);
  }

  // Rows and panels are cut only as far as caches and an even share for each thread need it.
  [[nodiscard]] plan::Product::Tasks tasks(int64_t threads, bool by_rows, bool repacks) const {
    const int64_t panels = p.panels.parts;
    const int64_t tiles = ceil_div(p.rows.count, p.tile_rows);
    const int64_t rows_in_cache = s.target.l2_bytes / (depth_.count * size_of(a_.dtype));
    int64_t groups = ceil_div(panels, widest_group());
    const int64_t part_rows = std::max(
        rows_in_cache / 2, by_rows && !repacks ? 2 * plan::kEpilogueRows : kRowsWorthPacking);
    int64_t parts = groups == 1 ? 1 : std::max<int64_t>(p.rows.count / part_rows, 1);
    if (by_rows) parts = std::min(round_up(parts, threads), tiles);
    // A block stays in cache for the other panels of its group, if there are any.
    const int64_t cached_rows =
        std::clamp<int64_t>(rows_in_cache / 8 / plan::kEpilogueRows, 1, 4) * plan::kEpilogueRows;
    const int64_t most_rows = by_rows ? 2 * plan::kEpilogueRows : plan::kMaxBlockRows;
    const auto blocks_for = [&] {
      return ceil_div(ceil_div(tiles, parts) * p.tile_rows,
                      groups < panels ? cached_rows : most_rows);
    };
    int64_t blocks = blocks_for();
    if (!by_rows && threads > 1) {
      const int64_t others = parts * p.batches.count;
      groups = std::clamp(ceil_div(kTasksPerThread * threads, others), groups, panels);
      const bool even =
          others * groups % threads == 0 && p.panels.size % (groups * p.panels.unit) == 0;
      blocks = round_up(
          blocks_for(),
          even ? 1 : std::min(threads, ceil_div(kTasksPerThread * threads, others * groups)));
    }
    return {parts, {panels, groups}, std::clamp<int64_t>(tiles / parts, 1, blocks)};
  }

  Selector& s;
  const loops::Statement& statement_;
  const loops::Product& work_;
  const Access& a_;
  const Access& b_;
  const plan::Axes depth_;
  plan::Product p;
  int64_t panel_bytes_, a_bytes_;
  int64_t chunk_ = 0;
  bool resumes_ = false;
};

}  // namespace

plan::Packing select_packing(Selector& s, Nest nest, const plan::Product& p, plan::Axes batches,
                             int64_t panel_bytes) {
  nest.coalesce();
  std::ranges::fill(nest.roles, loops::kOuter);
  const int outer = arrange_axes(nest, nest.axes() - 1);
  std::vector<int32_t> in_panel = accesses_of(nest, loops::kPanel);
  const int64_t row_bytes = p.panels.unit * size_of(nest.accesses[0].dtype);
  return {select_loop(s, std::move(nest), outer, outer - 1),
          std::move(in_panel),
          std::move(batches),
          p.panels,
          p.lanes,
          row_bytes,
          panel_bytes};
}

void select_product(Selector& s, const loops::Statement& statement) {
  ProductSelector(s, statement).run();
}

}  // namespace lazuli::cpu
