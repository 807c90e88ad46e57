// Drives the register tiles of a product. The left operand is read where it lies, through one
// pointer for each row. The right one is read in panels: in place if it lies well, and otherwise
// packed, once for all runs if it is a constant and as the work goes if not.
#include <cstring>
#include <optional>
#include <utility>

#include "cpu/exec/loop.h"
#include "cpu/plan/winograd.h"
#include "observe/metrics.h"

namespace lazuli::cpu {
namespace {

constexpr int64_t kTileRows = Target::kTileRows;
// The most rows whose sums are kept while the chunks of a panel go by.
constexpr int64_t kMaxBlockRows = 96 * kTileRows;
// The rows whose sums the epilogue finds in the first-level cache.
constexpr int64_t kEpilogueRows = 8 * kTileRows;
constexpr double kWorthSharing = 8000;  // Vector multiply-adds.

// Some axes of a nest, counted through as one.
struct Odometer {
  Dims extents, a, b;  // Strides in bytes.

  Odometer(const Nest& nest, int64_t tag) {
    for (int axis = 0; axis < nest.axes(); ++axis) {
      if (nest.tags[axis] != tag) continue;
      extents.push_back(nest.extents[axis]);
      a.push_back(nest.accesses[0].strides[axis] * size_of(nest.accesses[0].dtype));
      b.push_back(nest.accesses[1].strides[axis] * size_of(nest.accesses[1].dtype));
    }
    if (extents.empty()) std::tie(extents, a, b) = std::tuple(Dims{1}, Dims{0}, Dims{0});
    count = product(extents);
  }

  [[nodiscard]] int64_t offset(const Dims& strides, int64_t i) const {
    int64_t bytes = 0;
    for (int axis = length(extents) - 1; axis > 0; --axis) {
      bytes += i % extents[axis] * strides[axis];
      i /= extents[axis];
    }
    return bytes + i * strides[0];
  }

  int64_t count;
};

// The summed dimension in segments, grouped into chunks whose part of a panel stays in cache.
struct Depth {
  std::vector<Segment> segments;
  Small<int> chunk_ends;
  Small<int64_t> chunk_lengths;
  int64_t a_step = 0;
  int64_t b_step = 0;

  Depth() = default;
  Depth(const Odometer& axes, int64_t most) : a_step(axes.a.back()), b_step(axes.b.back()) {
    const int64_t run = axes.extents.back();
    const int64_t piece = ceil_div(run, ceil_div(run, most));
    for (int64_t k = 0; k < axes.count;) {
      const int64_t size = std::min(piece, run - k % run);
      if (chunk_ends.empty() || chunk_lengths.back() + size > most) {
        chunk_ends.push_back(0);
        chunk_lengths.push_back(0);
      }
      segments.push_back({axes.offset(axes.a, k), axes.offset(axes.b, k), size});
      chunk_ends.back() = length(segments);
      chunk_lengths.back() += size;
      k += size;
    }
  }
};

class ProductLaunch final : public Launch {
 public:
  ProductLaunch(const Step& step, const Program& program, KernelSet& kernels);
  bool run(const Frame& frame, Team& team) const override;

 private:
  struct Run {
    const Frame& frame;
    const char* a;
    const char* b;
    const char* packed;  // All panels, if they were packed beforehand.
    Loop::Addresses epilogue, packing;
    int64_t blocks;
  };
  // At the start of a thread's scratch memory: which panel the rest of it holds.
  struct Held {
    int64_t panel;
  };

  void plan_packing(const Product& product, const Program& program, KernelSet& kernels);
  void pack(const Run& run, int64_t batch, int64_t panel, char* to, char* scratch) const;
  std::shared_ptr<char> pack_all(const Run& run, Team& team) const;
  void run_task(const Run& run, int64_t batch, int64_t block, int64_t panel, char* scratch) const;
  [[nodiscard]] Loop::Range columns_of(int64_t panel) const {
    return {panel * width_, std::min(columns_.count, (panel + 1) * width_)};
  }

  Odometer batches_, rows_, columns_;
  Place a_, b_;
  int64_t lanes_, width_, panels_, row_bytes_;
  int64_t packed_row_bytes_ = 0, panel_bytes_ = 0;
  bool few_rows_ = false;
  bool reads_in_place_ = false;  // Unless b has been packed beforehand.
  bool fetches_rows_ = false;    // Whether the next tile's rows of a are prefetched.
  bool winograd_ = false;
  bool rows_outermost_ = false;
  std::array<int64_t, 2> taps_;
  Depth in_place_, packed_;
  Small<int> tiles_;  // Kernels, by vectors less one.
  std::optional<Loop> epilogue_, packing_;
  Small<int> sums_access_, panel_accesses_;
  int64_t sums_at_, panel_at_, staging_at_;  // Offsets in scratch memory.
};

ProductLaunch::ProductLaunch(const Step& step, const Program& program, KernelSet& kernels)
    : batches_(step.product->operands, kBatch),
      rows_(step.product->operands, kRow),
      columns_(step.product->operands, kColumn),
      a_(step.product->operands.accesses[0], program),
      b_(step.product->operands.accesses[1], program) {
  const Target& target = kernels.target();
  const Nest& operands = step.product->operands;
  const DType dtype = operands.accesses[0].dtype;
  const DType b_dtype = operands.accesses[1].dtype;
  const Buffer& b_buffer = program.buffers[operands.accesses[1].buffer];
  const Odometer depth(operands, kDepth);
  lanes_ = target.lanes(dtype);
  width_ = target.panel(dtype);
  panels_ = ceil_div(columns_.count, width_);
  row_bytes_ = width_ * size_of(dtype);
  packed_row_bytes_ = width_ * size_of(b_dtype);
  panel_bytes_ = depth.count * packed_row_bytes_;
  winograd_ = step.product->winograd_tile != 0;
  taps_ = step.product->taps;
  few_rows_ = !winograd_ && rows_.count <= target.few_rows() && depth.a.back() == size_of(dtype) &&
              depth.b.back() == size_of(b_dtype) && depth.extents.back() >= lanes_;

  const int64_t chunk = std::max<int64_t>(64, target.l2_bytes / 8 / row_bytes_);
  if (few_rows_) {
    in_place_ = Depth(depth, depth.count);
    tiles_.push_back(
        kernels.request(TileKernel{dtype, b_dtype, TileKernel::kFewRows, step.product->paired}));
  } else {
    // All widths at once: a later shape then finds its own among them.
    for (int vectors = 1; vectors <= target.panel_vectors(); ++vectors) {
      tiles_.push_back(kernels.request(TileKernel{dtype, b_dtype, vectors, step.product->paired}));
    }
    // Far-apart rows of b are worth gathering only if several tiles will read them.
    const bool compact = std::abs(depth.b.back()) <= 2 * packed_row_bytes_;
    reads_in_place_ = !winograd_ && columns_.b[0] == size_of(b_dtype) &&
                      (compact || rows_.count <= 4 * kTileRows || panel_bytes_ > target.l2_bytes);
    if (b_buffer.constant && !(reads_in_place_ && compact))
      derives_from = static_cast<int>(b_buffer.position);
    if (reads_in_place_) in_place_ = Depth(depth, compact ? chunk : std::min<int64_t>(chunk, 128));
    Nest packed = operands;
    for (int64_t axis = packed.axes() - 1, stride = width_; axis >= 0; --axis) {
      if (packed.tags[axis] != kDepth) continue;
      packed.accesses[1].strides[axis] = stride;
      stride *= packed.extents[axis];
    }
    packed.coalesce();
    packed_ = Depth(Odometer(packed, kDepth), chunk);
    packed_.b_step = packed_row_bytes_;
    plan_packing(*step.product, program, kernels);
  }

  Nest epilogue = step.nest;
  epilogue.coalesce();
  if (epilogue.axes() == 1) epilogue.insert_axis(0, 1, kRow);
  const int outer = epilogue.axes();
  epilogue_.emplace(std::move(epilogue), outer, outer - 1, program, kernels);
  sums_access_ = epilogue_->accesses_of(kAccumulator);

  // Threads that split the rows each read all of b, but keep their rows of a and of the result in
  // their own caches from one layer to the next.
  const int64_t b_bytes = batches_.count * panels_ * panel_bytes_;
  const int64_t a_bytes = batches_.count * rows_.count * depth.count * size_of(dtype);
  const int64_t c_bytes = batches_.count * rows_.count * columns_.count * size_of(dtype);
  const bool batches_interleave =
      std::abs(rows_.a.back()) > std::abs(batches_.a.back()) && b_buffer.constant;
  rows_outermost_ = b_bytes < 2 * (a_bytes + c_bytes) && rows_.count >= kEpilogueRows &&
                    (batches_.count == 1 || batches_interleave);

  // The processor's own prefetcher gets no grip on short rows that lie far apart.
  const int64_t row_length = depth.count * size_of(dtype);
  fetches_rows_ = depth.extents.size() == 1 && depth.a[0] == size_of(dtype) &&
                  row_length <= 16 * kLine && rows_.a.back() > 2 * row_length &&
                  a_bytes > target.l2_bytes / 2;

  sums_at_ = kLine;
  panel_at_ = sums_at_ + std::min(rows_.count, kMaxBlockRows) * row_bytes_;
  staging_at_ = panel_at_ + (packing_ && !winograd_ ? round_up(panel_bytes_, kLine) : 0);
  scratch_bytes =
      staging_at_ + std::max(epilogue_->scratch_bytes(), packing_ ? packing_->scratch_bytes() : 0);
  flops = (step.product->paired ? 4 : 2) * static_cast<double>(operands.points());
  traffic = static_cast<double>(operands.reach(operands.accesses[0]) * size_of(dtype) +
                                batches_.count * depth.count * columns_.count * size_of(b_dtype));
  const auto loads = static_cast<double>(b_bytes) / kLine;
  parallel = std::max(flops / 2 / static_cast<double>(lanes_), 6 * loads) > kWorthSharing;
}

// The loop that packs one panel of one batch; for Winograd, of all its points.
void ProductLaunch::plan_packing(const Product& product, const Program& program,
                                 KernelSet& kernels) {
  Nest nest = product.operands;
  nest.accesses.erase(nest.accesses.begin());
  for (int axis = nest.axes() - 1; axis >= 0; --axis) {
    if (nest.tags[axis] < kDepth) nest.fix_axis(axis, 0);
  }
  const Access from = nest.accesses.pop_back_val();
  Access to{.buffer = kPanel, .dtype = from.dtype};
  Dims panel = nest.extents;
  panel.back() = width_;
  to.strides = row_major_strides(panel);
  if (winograd_) {
    const int64_t point = panels_ * panel_bytes_ / size_of(from.dtype);
    winograd::transform(nest, winograd::filter_matrix(product.winograd_tile), {from, product.taps},
                        {to, {(product.winograd_tile + 2) * point, point}});
  } else {
    nest.store(to, nest.load(from));
  }
  nest.coalesce();
  std::ranges::fill(nest.tags, kOuter);
  const int outer = arrange_axes(nest, nest.axes() - 1, kernels.target());
  packing_.emplace(std::move(nest), outer, outer - 1, program, kernels);
  panel_accesses_ = packing_->accesses_of(kPanel);
}

void ProductLaunch::pack(const Run& run, int64_t batch, int64_t panel, char* to,
                         char* scratch) const {
  const Loop::Range columns = columns_of(panel);
  // Lanes past the last column are computed and dropped; zeros keep them from being slow denormals.
  if ((columns.end - columns.begin) % lanes_ != 0) {
    for (int64_t point = 0; point < (winograd_ ? batches_.count : 1); ++point) {
      std::memset(to + point * panels_ * panel_bytes_, 0, panel_bytes_);
    }
  }
  Loop::Addresses addresses = run.packing;
  const int64_t from = batches_.offset(batches_.b, batch);
  for (int64_t& address : addresses) address += from;
  for (const int access : panel_accesses_) {
    addresses[access] += reinterpret_cast<int64_t>(to) - from - panel * packed_row_bytes_;
  }
  packing_->run(run.frame.kernels, addresses, {0, packing_->rows()}, columns,
                scratch + staging_at_);
}

std::shared_ptr<char> ProductLaunch::pack_all(const Run& run, Team& team) const {
  static auto& packings = metrics::counter("weights_packed");
  ++packings;
  std::shared_ptr<char> packed = memory::block(batches_.count * panels_ * panel_bytes_);
  team.run((winograd_ ? 1 : batches_.count) * panels_, [&](int64_t task, int thread) {
    pack(run, task / panels_, task % panels_, packed.get() + task * panel_bytes_,
         run.frame.scratch_of(thread));
  });
  return packed;
}

bool ProductLaunch::run(const Frame& frame, Team& team) const {
  Run run{frame, a_.pointer(frame), b_.pointer(frame), nullptr, epilogue_->resolve(frame), {}, 1};
  if (packing_) run.packing = packing_->resolve(frame);
  std::shared_ptr<char> packed;
  if (derives_from >= 0) {
    const ir::InputBuffer& input = frame.invocation.inputs[derives_from];
    if (input.derived != nullptr) {
      Words recipe{run.b - input.data + input.offset, taps_[0], taps_[1]};
      packing_->append_identity(frame.kernels, recipe);
      recipe.insert(recipe.end(), batches_.extents.begin(), batches_.extents.end());
      recipe.insert(recipe.end(), batches_.b.begin(), batches_.b.end());
      packed = input.derived->get(recipe, [&] { return pack_all(run, team); });
    }
  }
  if (winograd_ && !packed) packed = pack_all(run, team);
  run.packed = packed.get();

  // Rows are cut into blocks only as far as caches and an even share for each thread need it.
  const int64_t threads = parallel ? team.size() : 1;
  const int64_t others = batches_.count * panels_;
  const bool repacks = run.packed == nullptr && !reads_in_place_ && !few_rows_;
  const bool by_rows = rows_outermost_ && !(repacks && others > 1);
  const int64_t tiles = ceil_div(rows_.count, kTileRows);
  run.blocks = ceil_div(rows_.count, by_rows ? 2 * kEpilogueRows : kMaxBlockRows);
  if (by_rows ||
      (others < 8 * threads && (others % threads != 0 || columns_.count % width_ != 0))) {
    run.blocks = std::min(tiles, round_up(run.blocks, threads));
  }
  if (few_rows_) run.blocks = 1;

  for (int thread = 0; thread < threads && packing_ && run.packed == nullptr; ++thread) {
    reinterpret_cast<Held*>(frame.scratch_of(thread))->panel = -1;
  }
  const auto task = [&](int64_t i, int thread) {
    const int64_t block = by_rows ? i / others : i % run.blocks;
    const int64_t other = by_rows ? i % others : i / run.blocks;
    run_task(run, other / panels_, block, other % panels_, frame.scratch_of(thread));
  };
  if (parallel) {
    team.run(others * run.blocks, task);
  } else {
    for (int64_t i = 0; i < others * run.blocks; ++i) task(i, 0);
  }
  return true;
}

void ProductLaunch::run_task(const Run& run, int64_t batch, int64_t block, int64_t panel,
                             char* scratch) const {
  const Loop::Range columns = columns_of(panel);
  const int64_t width = columns.end - columns.begin;
  const int64_t all_tiles = few_rows_ ? 1 : ceil_div(rows_.count, kTileRows);
  const int64_t first_tile = all_tiles * block / run.blocks;
  const int64_t tiles = all_tiles * (block + 1) / run.blocks - first_tile;
  const int64_t first_row = first_tile * kTileRows;
  const int64_t rows = std::min(rows_.count - first_row, tiles * kTileRows);

  std::array<int64_t, kMaxBlockRows + kTileRows> row_offsets;  // NOLINT: filled below
  for (int64_t i = 0; i < rows;) {
    const int64_t in_run = (first_row + i) % rows_.extents.back();
    const int64_t end = std::min(rows, i + rows_.extents.back() - in_run);
    for (int64_t at = rows_.offset(rows_.a, first_row + i); i < end; at += rows_.a.back()) {
      row_offsets[i++] = at;
    }
  }

  const int64_t panel_number = batch * panels_ + panel;
  const char* b = run.b + batches_.offset(batches_.b, batch) + columns.begin * columns_.b[0];
  const Depth* depth = &packed_;
  if (run.packed != nullptr) {
    b = run.packed + panel_number * panel_bytes_;
  } else if (few_rows_ || (reads_in_place_ && width % lanes_ == 0)) {
    depth = &in_place_;
  } else {
    b = scratch + panel_at_;
    if (std::exchange(reinterpret_cast<Held*>(scratch)->panel, panel_number) != panel_number) {
      pack(run, batch, panel, scratch + panel_at_, scratch);
    }
  }

  const TileKernel::Function kernel =
      run.frame.kernels.function<TileKernel>(tiles_[few_rows_ ? 0 : (width - 1) / lanes_]);
  TileArguments tile{.a = run.a + batches_.offset(batches_.a, batch),
                     .a_step = depth->a_step,
                     .b = b,
                     .b_step = few_rows_ ? columns_.b[0] : depth->b_step,
                     .columns = width,
                     .segments_end = depth->segments.data()};
  Loop::Addresses addresses = run.epilogue;
  const int64_t base = batch * rows_.count + first_row;
  const int64_t even_share = rows / tiles;
  const int64_t taller_tiles = rows % tiles;
  const int chunks = length(depth->chunk_ends);
  for (int chunk = 0; chunk < chunks; ++chunk) {
    tile.segments = tile.segments_end;
    tile.segments_end = depth->segments.data() + depth->chunk_ends[chunk];
    tile.accumulate = chunk;
    // While this chunk is in use, the tiles between them fetch the one that lies after it.
    const int64_t chunk_length = depth->chunk_lengths[chunk];
    const bool streams = run.packed != nullptr;
    tile.prefetch_step = streams ? std::min(kLine, ceil_div(packed_row_bytes_, tiles)) : 0;
    tile.prefetch = b + tile.segments->b + (streams ? chunk_length * packed_row_bytes_ : 0);

    int64_t unfinished = 0;  // The first row that the epilogue has not had.
    for (int64_t t = 0, row = 0; t < tiles; ++t) {
      tile.rows = even_share + (t < taller_tiles ? 1 : 0);
      tile.row_offsets = &row_offsets[row];
      const int64_t first_kept = chunks == 1 ? unfinished : 0;
      tile.c = scratch + sums_at_ + (row - first_kept) * row_bytes_;
      if (fetches_rows_ && t + 1 < tiles) {
        for (int64_t next = row + tile.rows; next < std::min(rows, row + tile.rows + kTileRows);
             ++next) {
          prefetch(tile.a + row_offsets[next], depth->chunk_lengths[0] * depth->a_step);
        }
      }
      if (chunk + 1 == chunks)
        epilogue_->prefetch(run.epilogue, {base + row, base + row + tile.rows}, columns);
      kernel(&tile);
      tile.prefetch += tile.prefetch_step * chunk_length;
      row += tile.rows;
      if (chunk + 1 < chunks || (row < rows && row - unfinished < kEpilogueRows)) continue;
      for (const int access : sums_access_) {
        addresses[access] = reinterpret_cast<int64_t>(scratch + sums_at_) -
                            (base + first_kept + panel) * row_bytes_;
      }
      epilogue_->run(run.frame.kernels, addresses, {base + unfinished, base + row}, columns,
                     scratch + staging_at_);
      unfinished = row;
    }
  }
}

}  // namespace

std::unique_ptr<Launch> make_product_launch(const Step& step, const Program& program,
                                            KernelSet& kernels) {
  return std::make_unique<ProductLaunch>(step, program, kernels);
}

}  // namespace lazuli::cpu
