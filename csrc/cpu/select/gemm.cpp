// Chooses a GEMM's micro-kernels, how it reads its right operand, and how its sum is cut to fit the
// caches.
#include "cpu/select/selector.h"
#include "loops/winograd.h"

namespace lazuli::cpu {
namespace {

using loops::Access;
using loops::Nest;
using loops::Role;
using plan::kTileRows;

plan::Axes axes_of(const Nest& nest, Role role) {
  plan::Axes axes;
  for (int axis = 0; axis < nest.axes(); ++axis) {
    if (nest.roles[axis] != role) continue;
    axes.extents.push_back(nest.extents[axis]);
    axes.a.push_back(nest.accesses[0].strides[axis] * size_of(nest.accesses[0].dtype));
    axes.b.push_back(nest.accesses[1].strides[axis] * size_of(nest.accesses[1].dtype));
  }
  if (axes.extents.empty()) return plan::Axes::single(1, 0, 0);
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
  const plan::Axes groups = plan::Axes::single(axes.extents[0], axes.a[0], axes.b[0]);
  plan::Depth depth = in_chunks(groups, ceil_div(most, words));
  for (plan::Segment& segment : depth.segments) segment.length *= words;
  for (plan::Depth::Chunk& chunk : depth.chunks) chunk.length *= words;
  return depth;
}

class GemmSelector {
 public:
  GemmSelector(Selector& s, const loops::Statement& statement)
      : s(s),
        statement_(statement),
        work_(*statement.gemm),
        a_(work_.operands.accesses[0]),
        b_(work_.operands.accesses[1]),
        depth_(axes_of(work_.operands, loops::kDepth)),
        p{.a = s.place(a_),
          .b = s.place(b_),
          .batches = axes_of(work_.operands, loops::kBatch),
          .rows = axes_of(work_.operands, loops::kRow),
          .columns = work_.operands.extents.back(),
          .column_step = b_.strides.back() * size_of(b_.dtype),
          .panel_columns = s.target.panel(a_.dtype),
          .panel_bytes = depth_.count * s.target.panel(a_.dtype) * size_of(b_.dtype),
          .panel_steps = depth_.count,
          .kernels = {.lanes = s.target.lanes(a_.dtype)},
          .sums_row_bytes = int64_t{s.target.panel(a_.dtype)} * size_of(a_.dtype)},
        panels_(ceil_div(p.columns, p.panel_columns)),
        a_bytes_(p.batches.count * p.rows.count * depth_.count * size_of(a_.dtype)) {}

  // Its operands are in cache, and its columns go by in whole vectors, for which they have room.
  plan::Node inside_a_task() {
    p.window = statement_.window;
    p.depth = plan::Depth::single(depth_.count, depth_.a[0], depth_.b[0]);
    p.kernels.panels_at_once = panels_;
    // Only the last block of a For can end inside a panel.
    const std::vector<plan::Place::Move>& moves = p.window[1].end.moves;
    const int64_t columns =
        moves.empty() ? p.columns
                      : s.fors[~moves[0].counter / plan::kCountersOfAFor]->turns.span.size;
    fuse_epilogue(s, statement_.nest, {a_.dtype, b_.dtype}, columns, p);
    return {std::move(p)};
  }

  plan::Node launch() {
    if (work_.winograd_tile != 0 && depth_.extents.size() == 1)
      chunk_ = winograd_chunk(work_.winograd_tile, p.rows.count, depth_.count, p.columns, s.target);
    p.kernels.along_depth = work_.winograd_tile == 0 && work_.coding == ir::Coding::None &&
                            packing_is_wasted() && depth_.a.back() == size_of(a_.dtype) &&
                            depth_.b.back() == size_of(b_.dtype) &&
                            depth_.extents.back() >= p.kernels.lanes;
    p.kernels.along_depth |= reads_groups_in_place();
    if (p.kernels.along_depth) {
      in_place_ = has_groups(work_.coding) ? plan::Depth::single(depth_.extents[0], depth_.a[0], 0)
                                           : in_chunks(depth_, depth_.count);
      in_place_->b_step = p.column_step;
      request_kernel(MicroKernel::kFewRows);
    } else {
      choose_matrices();
      choose_panels();
    }
    if ((p.kernels.along_depth || chunk_ > 0) && weight_ < 0 && p.b.base == plan::Place::Input)
      s.result.streamed.insert(p.b.index);
    choose_fetches();
    choose_grain();
    add_epilogue();
    const int64_t points = p.batches.count * depth_.count * p.columns;
    s.note().flops = work_.flops();
    s.note().bytes = static_cast<double>(work_.operands.reach(a_) * size_of(a_.dtype) +
                                         points * size_of(b_.dtype));
    cycles_ = loops::gemm_cycles({p.batches.count, p.rows.count, depth_.count, p.columns, a_.dtype},
                                 size_of(b_.dtype), s.target);

    if (hoists_ || (work_.winograd_tile != 0 && chunk_ == 0)) return packed_first();
    if (may_be_narrow()) return narrow_if_exact();
    if (weight_ < 0) return unpacked();
    plan::If choice{{plan::Place::Packed, weight_}};
    choice.body = plan::seq_of(packed(p, choice.flags));
    choice.otherwise = plan::seq_of(unpacked());
    return {std::move(choice)};
  }

 private:
  // All panels are at `panels`.
  plan::Node packed(plan::Gemm gemm, const plan::Place& panels) const {
    gemm.b = panels;
    const Dims strides =
        row_major_strides(joined(to_dims(gemm.batches.extents), Dims{panels_ * gemm.panel_bytes}));
    gemm.batches.b.assign(strides.begin(), strides.end() - 1);
    gemm.column_step = gemm.panel_bytes / gemm.panel_columns;
    gemm.depth = packed_;
    gemm.prefetch.b_is_dense = true;
    gemm.prefetch.next_chunk = packed_.chunks.size() > 1;
    return s.launch(std::move(gemm), cycles_);
  }

  plan::Node unpacked() {
    if (chunk_ > 0) {
      p.depth = plan::Depth::single(chunk_, packed_.a_step, packed_.b_step);
      p.depth.resumes = weight_ >= 0 && packed_.chunks.size() == 1;
      return s.launch(in_chunks_of_channels(s, work_, std::move(p), chunk_), cycles_);
    }
    p.depth = in_place_ ? std::move(*in_place_) : packed_;
    // In place, vectors would reach past the last column.
    if (packing_ && (!in_place_ || p.columns % p.kernels.lanes != 0))
      p.repack = {std::move(*packing_), std::move(packed_),
                  in_place_ ? (panels_ - 1) * p.panel_columns : 0};
    return s.launch(std::move(p), cycles_);
  }

  // Such a product waits for memory, and its kernel sums the same way whatever it widens.
  [[nodiscard]] bool may_be_narrow() const {
    return s.target.narrows_weights && streams_b() && !work_.paired &&
           work_.coding == ir::Coding::None && b_.dtype == DType::F32 &&
           p.b.base == plan::Place::Input && p.b.moves.empty() && p.batches.count == 1 &&
           depth_.extents.size() == 1 && !s.is_unusual &&
           p.columns * p.column_step >= s.target.l2_bytes / 2;
  }

  plan::Node narrow_if_exact() {
    const int64_t end = p.b.offset + p.columns * p.column_step;
    const plan::Place source = p.b;
    std::vector<plan::Weight>& weights = s.result.plan.weights;
    const int first = length(weights);
    for (const auto form : {plan::Weight::Bf16, plan::Weight::Fp16})
      weights.push_back(
          {.place = source, .source_begin = source.offset, .source_end = end, .form = form});
    s.weight_readers.resize(weights.size());
    plan::Gemm narrow = p;
    narrow.depth = *in_place_;
    narrow.depth.b_step = narrow.column_step /= 2;
    plan::Node node = unpacked();
    for (const auto& [weight, dtype] : {std::pair(first + 1, DType::F16), {first, DType::BF16}}) {
      narrow.b = {plan::Place::Packed, weight};
      narrow.kernels.by_vectors = {s.result.kernels.request(
          MicroKernel{a_.dtype, dtype, MicroKernel::kFewRows, false, true})};
      plan::If choice{narrow.b, 0, plan::seq_of(s.launch(plan::Gemm(narrow), cycles_))};
      choice.otherwise.push_back(std::move(node));
      node = {std::move(choice)};
    }
    return node;
  }

  // Codes that are not kept packed, as those of a table that is also looked up in, take longer to
  // pack than three rows take to read them as they lie. A group has to fill half a vector.
  [[nodiscard]] bool reads_groups_in_place() const {
    return work_.coding == ir::Coding::ByteGroups && !b_is_constant() && !work_.is_invariant &&
           p.rows.count <= kTileRows / 2 && depth_.extents.size() == 2 &&
           2 * (depth_.extents[1] - 1) >= p.kernels.lanes &&
           (s.target.cheap_masks || (depth_.extents[1] - 1) % p.kernels.lanes == 0);
  }

  // Unless the weight is kept, all threads pack it into the run's spare memory.
  plan::Node packed_first() {
    const plan::Place panels{weight_ >= 0 ? plan::Place::Packed : plan::Place::Spare,
                             std::max(weight_, 0), s.spare_bytes};
    s.spare_bytes += round_up(packing_->bytes(), plan::kLine);
    int64_t& needed =
        weight_ >= 0 ? s.result.plan.weights[weight_].spare_bytes : s.result.plan.spare_bytes;
    needed = std::max(needed, s.spare_bytes);
    // About a cycle for each element.
    const auto cycles = static_cast<double>(packing_->bytes()) / size_of(b_.dtype);
    plan::Node pack = s.launch_before(plan::Pack{std::move(*packing_), panels}, cycles);
    if (weight_ >= 0) pack = {plan::If{panels, 0, {}, plan::seq_of(std::move(pack))}};
    if (!hoists_) return {plan::seq_of(std::move(pack), packed(std::move(p), panels))};
    s.hoisted.push_back(std::move(pack));
    return packed(std::move(p), panels);
  }

  [[nodiscard]] bool b_is_constant() const {
    const auto follows_a_for = [](const plan::Place::Move& move) { return move.counter < 0; };
    return s.program.variables[b_.variable].constant &&
           std::ranges::none_of(p.b.moves, follows_a_for);
  }

  // Without packing, each sum ends with adding up a vector's lanes, which takes as long as some 50
  // steps of it. Packing at each run takes as long as ten rows, and a packed weight takes memory.
  [[nodiscard]] bool packing_is_wasted() const {
    constexpr int64_t kMostRows = 12;
    constexpr int64_t kDepthForEachRow = 8;
    constexpr int64_t kDepthOfAWeight = 512;
    if (b_is_constant() && s.target.has_packed_weights) return false;
    const int64_t rows = p.rows.count;
    // A weight has one layout for a batch of any size, unless that fits a single tile of dots.
    if (b_is_constant() && p.batches.count == 1) return rows <= s.target.few_rows();
    const int64_t least_depth =
        b_is_constant() || work_.is_invariant ? kDepthOfAWeight : kDepthForEachRow * rows;
    return rows <= s.target.few_rows() ||
           (rows <= kMostRows && depth_.extents.back() >= least_depth);
  }

  // A matrix instruction takes nearly as long for a part of its registers as for all. With this
  // share of them filled, it is still faster than vectors.
  void choose_matrices() {
    constexpr int64_t kSide = Target::kMatrixSide;
    constexpr int64_t kFewestRows = kSide / 2 - 1;
    constexpr int64_t kFewestWords = kSide / 4;
    const bool is_bf16 = work_.paired && is_float(a_.dtype);
    if (!s.target.has_matrices || (!is_bf16 && work_.coding == ir::Coding::None)) return;
    const bool grouped = has_groups(work_.coding);
    // A block with a multiplier of its own is too short a sum for them.
    if (has_multipliers()) return;
    if (!grouped && depth_.a.back() != size_of(a_.dtype)) return;
    const int64_t run = depth_.extents.back() - (grouped ? 1 : 0);
    const int64_t halves = left_words_per_word(work_.coding);
    int64_t words = kSide / halves;
    while (run % words != 0) --words;
    if (p.rows.extents.back() < kFewestRows || words * halves < kFewestWords) return;
    p.kernels.matrix_words = words;
    p.kernels.tile_rows = 2 * kSide;
  }

  // Fetching ahead slows a GEMM whose operand stays near the core from one run to the next.
  [[nodiscard]] bool streams_b() const {
    return p.kernels.along_depth && is_b_dense() &&
           (s.target.streams_inputs || s.target.outgrows_caches(s.input_bytes));
  }

  [[nodiscard]] MicroKernel micro_kernel(int vectors) const {
    return {a_.dtype,
            b_.dtype,
            vectors,
            work_.paired,
            streams_b(),
            work_.coding,
            p.kernels.matrix_words > 0,
            static_cast<int>(work_.block_words),
            has_multipliers()};
  }

  void request_kernel(int vectors) {
    p.kernels.by_vectors.push_back(s.result.kernels.request(micro_kernel(vectors)));
  }

  [[nodiscard]] bool has_multipliers() const {
    return has_groups(work_.coding) && depth_.extents.back() - 1 > work_.block_words;
  }

  [[nodiscard]] bool is_b_dense() const {
    return p.column_step == depth_.count * size_of(b_.dtype);
  }

  void choose_panels() {
    // A chunk of the panel shares the cache with the rows of a, the sums and the next chunk.
    // Matrices read their rows of a twice, so these should stay in the first-level cache.
    constexpr int64_t kMatrixChunk = 256;
    const int64_t chunk = p.kernels.matrix_words > 0
                              ? kMatrixChunk
                              : std::max<int64_t>(64, s.target.l2_bytes / 8 / p.sums_row_bytes);
    // Rows of b that lie far apart may all fall into a few sets of the cache.
    constexpr int64_t kScatteredChunk = 128;
    const int64_t row_bytes = p.panel_columns * size_of(b_.dtype);
    // Far-apart rows of b are worth gathering only if several tiles will read them.
    const bool compact = std::abs(depth_.b.back()) <= 2 * row_bytes;
    if (work_.winograd_tile == 0 && p.kernels.matrix_words == 0 &&
        work_.coding == ir::Coding::None && p.column_step == size_of(b_.dtype) &&
        (compact || p.rows.count <= 4 * kTileRows || p.panel_bytes > s.target.l2_bytes)) {
      in_place_ = in_chunks(depth_, compact ? chunk : std::min(chunk, kScatteredChunk));
    }
    packed_ = packed_depth(chunk, true);
    if (chunk_ > 0 && !is_worth_keeping()) return;
    add_packing();
    // What runs only for unusual data is not worth a copy.
    if ((in_place_ && compact) || s.is_unusual) return;
    hoists_ = work_.is_invariant;
    if (hoists_) in_place_.reset();
    if (!b_is_constant()) return;
    keep_packed();
    // A run must give the same bits before the weight has been packed as after. So either the
    // shorter chunks go on from one another, or both forms have the same chunks.
    const bool resumes = packed_.chunks.size() == 1;
    if (in_place_ && resumes) {
      in_place_->resumes = true;
    } else if (in_place_) {
      // A single tile reads nothing twice, so its chunks need not stay in cache.
      const int64_t shared = p.rows.count <= kTileRows ? chunk : std::min(chunk, kScatteredChunk);
      in_place_ = in_chunks(depth_, shared);
      packed_ = packed_depth(shared, false);
    } else if (chunk_ > 0 && !resumes) {
      packed_ = packed_depth(chunk_, true);
    }
  }

  // Unless it `coalesces`, the chunks end where those of the operand in place do.
  [[nodiscard]] plan::Depth packed_depth(int64_t chunk, bool coalesces) const {
    Nest packed = work_.operands;
    for (int64_t axis = packed.axes() - 1, stride = p.panel_columns; axis >= 0; --axis) {
      if (packed.roles[axis] != loops::kDepth) continue;
      packed.accesses[1].strides[axis] = stride;
      stride *= packed.extents[axis];
    }
    if (coalesces) packed.coalesce();
    const plan::Axes steps = axes_of(packed, loops::kDepth);
    const int64_t unit = p.kernels.matrix_words > 0 ? p.kernels.matrix_words : work_.block_words;
    plan::Depth depth = has_groups(work_.coding)
                            ? in_chunks_of_groups(steps, chunk)
                            : in_chunks(steps, chunk, std::max<int64_t>(unit, 1));
    depth.b_step = p.panel_columns * size_of(b_.dtype);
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
    panel.back() = p.panel_columns;
    const Access to{
        .variable = loops::kPanel, .dtype = from.dtype, .strides = row_major_strides(panel)};
    const int tile = work_.winograd_tile;
    if (tile != 0) {
      const int64_t point = panels_ * p.panel_bytes / size_of(from.dtype);
      loops::winograd::transform(nest, loops::winograd::filter_matrix(tile), {from, work_.taps},
                                 {to, {(tile + 2) * point, point}});
    } else {
      nest.store(to, nest.load(from));
    }
    packing_ = {.nest = select_copying(s, std::move(nest)),
                .batches = tile != 0 ? plan::Axes::single(1, 0, 0) : p.batches,
                .panels = {p.columns, panels_, p.panel_columns},
                .lanes = p.kernels.lanes,
                .row_bytes = p.panel_columns * size_of(from.dtype),
                .panel_bytes = p.panel_bytes,
                .points = tile != 0 ? p.batches.count : 1};
  }

  // A transform is up to four times the size of its filter. Beyond a share of the model's own size,
  // large ones are made again at each run.
  [[nodiscard]] bool is_worth_keeping() const {
    constexpr int64_t kAlwaysAffordable = 56 << 20;
    return b_is_constant() &&
           (chunk_ == 0 || s.transform_bytes + p.batches.count * panels_ * p.panel_bytes <=
                               kAlwaysAffordable + s.input_bytes / 4);
  }

  void keep_packed() {
    const plan::Nest& loop = packing_->nest;
    Words recipe{work_.winograd_tile, work_.taps[0],   work_.taps[1],
                 size_of(b_.dtype),   p.panel_columns, length(loop.extents)};
    for (const Words* part : std::initializer_list<const Words*>{
             &loop.extents, &loop.strides, &p.batches.extents, &p.batches.b}) {
      recipe.insert(recipe.end(), part->begin(), part->end());
    }
    Words key = recipe;
    key.insert(key.end(), {p.b.index, p.b.offset, length(recipe)});
    for (const plan::Place::Move& move : p.b.moves)
      key.insert(key.end(), {move.counter, move.bytes});
    std::vector<plan::Weight>& weights = s.result.plan.weights;
    const auto [entry, is_new] = s.weights.try_emplace(std::move(key), length(weights));
    if (is_new)
      describe_source(weights.emplace_back(plan::Weight{p.b, *packing_, std::move(recipe)}));
    if (is_new && work_.winograd_tile != 0) s.transform_bytes += packing_->bytes();
    weight_ = entry->second;
    weights[weight_].uses += hoists_ ? 1 : s.times;
    s.weight_readers.resize(weights.size());
    ++s.weight_readers[weight_];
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

  [[nodiscard]] bool takes_several_panels() const {
    return !p.kernels.along_depth && p.kernels.matrix_words == 0 && !has_groups(work_.coding);
  }

  // Whether one call of a micro-kernel can finish the sums of many tiles.
  [[nodiscard]] bool makes_whole_sums() const {
    return takes_several_panels() && chunk_ == 0 && p.prefetch.row_bytes == 0 &&
           packed_.chunks.size() == 1 && (!in_place_ || in_place_->chunks.size() == 1);
  }

  void add_epilogue() {
    Nest nest = statement_.nest;
    nest.coalesce();
    if (nest.axes() == 1) nest.insert_axis(0, 1, loops::kRow);
    // A mask makes a kernel of its own. Columns that are no weight's may change at every step.
    const bool may_mask = s.target.cheap_masks && b_is_constant();
    // One or two rows gain nothing from a kernel of their own.
    if (makes_whole_sums() && p.rows.count > 2 && fits_in_registers(nest, work_.coding) &&
        (p.columns % p.kernels.lanes == 0 || may_mask)) {
      fuse_epilogue(s, nest, micro_kernel(0), p.columns, p);
      p.kernels.panels_at_once = p.grain.widest_group;
      return;
    }
    // All widths at once: a later shape then finds its own among them.
    for (int vectors = 1; !p.kernels.along_depth && vectors <= s.target.panel_vectors(); ++vectors)
      request_kernel(vectors);
    if (takes_several_panels()) choose_calls(nest);
    const int outer = nest.axes();
    p.epilogue = select_nest(s, std::move(nest), outer, outer - 1);
  }

  // An epilogue streams best along long rows, unless it transposes.
  void choose_calls(Nest& epilogue) {
    // A tile's rows of this length leave most of the first-level cache to the operands.
    constexpr int64_t kWidestSums = 1024;
    // A call costs about ten steps. But between calls, what comes next is fetched.
    constexpr int64_t kStepsInACall = 512;
    const auto is_strided = [](const Access& access) {
      return access.is_memory() && access.strides.back() != 0 && access.strides.back() != 1;
    };
    if (makes_whole_sums() && std::ranges::none_of(epilogue.accesses, is_strided)) {
      p.kernels.panels_at_once = std::min(p.grain.widest_group, kWidestSums / p.sums_row_bytes);
      p.sums_row_bytes *= p.kernels.panels_at_once;
      for (Access& sums : epilogue.accesses) {
        for (int axis = 0; sums.variable == loops::kAccumulator && axis + 1 < epilogue.axes();
             ++axis)
          sums.strides[axis] *= p.kernels.panels_at_once;
      }
    }
    const int64_t tiles = p.prefetch.row_bytes > 0 || chunk_ > 0
                              ? 1
                              : kStepsInACall / (depth_.count * p.kernels.panels_at_once);
    p.kernels.rows_at_once = std::clamp(tiles * kTileRows, kTileRows, plan::kEpilogueRows);
  }

  void choose_fetches() {
    const int64_t row_length = depth_.count * size_of(a_.dtype);
    p.prefetch.a_is_dense =
        !p.kernels.along_depth && p.rows.a.back() == row_length && a_bytes_ > s.target.l2_bytes / 2;
    p.prefetch.b_is_dense = !p.kernels.along_depth && is_b_dense();
    // The processor's own prefetcher gets no grip on short rows that lie far apart.
    if (depth_.extents.size() == 1 && depth_.a[0] == size_of(a_.dtype) &&
        row_length <= 16 * plan::kLine && p.rows.a.back() > 2 * row_length &&
        a_bytes_ > s.target.l2_bytes / 2) {
      p.prefetch.row_bytes = row_length;
    }
  }

  void choose_grain() {
    // A group shares the cache with the next one, and with a block of rows.
    if (!p.kernels.along_depth)
      p.grain.widest_group =
          std::clamp<int64_t>(3 * s.target.l2_bytes / 8 / p.panel_bytes, 1, panels_);
    p.grain.rows_in_cache = s.target.l2_bytes / (depth_.count * size_of(a_.dtype));
    // Threads that split the rows each read all of b, but keep their rows of a and of the result in
    // their own caches from one layer to the next.
    const int64_t c_bytes = p.batches.count * p.rows.count * p.columns * size_of(a_.dtype);
    const bool batches_interleave = std::abs(p.rows.a.back()) > std::abs(p.batches.a.back());
    p.grain.favors_rows = p.batches.count * panels_ * p.panel_bytes < 2 * (a_bytes_ + c_bytes) &&
                          (p.batches.count == 1 || batches_interleave);
  }

  Selector& s;
  const loops::Statement& statement_;
  const loops::Gemm& work_;
  const Access& a_;
  const Access& b_;
  const plan::Axes depth_;
  plan::Gemm p;  // But for how it reads b, which the next three say.
  std::optional<plan::Depth> in_place_;
  plan::Depth packed_;
  std::optional<plan::Packing> packing_;
  int64_t panels_, a_bytes_;
  int64_t chunk_ = 0;  // Of a Winograd filter's channels.
  int32_t weight_ = -1;
  bool hoists_ = false;  // It is packed before the Fors around it.
  double cycles_ = 0;
};

}  // namespace

plan::Node select_gemm(Selector& s, const loops::Statement& statement) {
  GemmSelector selector(s, statement);
  return statement.window.empty() ? selector.launch() : selector.inside_a_task();
}

}  // namespace lazuli::cpu
