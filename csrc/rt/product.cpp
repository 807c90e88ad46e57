// Drives the register tiles of a product, and packs its right operand.
#include <array>
#include <utility>

#include "observe/metrics.h"
#include "rt/loop.h"

namespace lazuli::rt {
namespace {

using plan::kTileRows;

Range columns_of(const plan::Cut& panels, int64_t panel) {
  return {panel * panels.unit, std::min(panels.size, (panel + 1) * panels.unit)};
}

void pack(const plan::Packing& packing, const Frame& frame, int64_t batch, int64_t panel, char* to,
          char* scratch) {
  const Range columns = columns_of(packing.panels, panel);
  // Lanes past the last column are computed and dropped; zeros keep them from being slow denormals.
  if ((columns.end - columns.begin) % packing.lanes != 0) {
    for (int64_t point = 0; point < (packing.transforms ? packing.batches.count : 1); ++point) {
      std::memset(to + point * packing.panels.parts * packing.panel_bytes, 0, packing.panel_bytes);
    }
  }
  Addresses addresses(packing.loop, frame);
  const int64_t from = packing.batches.offset(packing.batches.b, batch);
  for (int i = 0; i < addresses.size(); ++i) addresses[i] += from;
  // The loop counts columns from the first panel's, so its destination is moved back to match.
  for (const int place : packing.panel) {
    addresses[place] += as_number(to) - from - panel * packing.row_bytes;
  }
  run_loop(packing.loop, frame, addresses, {0, packing.loop.rows()}, columns, scratch);
}

// What the tasks of one run of a product share.
struct Shared {
  const plan::Product& product;
  const Frame& frame;
  const char* a;
  const char* b;
  const char* packed;  // All panels, if they were packed beforehand.
  int64_t blocks;
  Addresses epilogue;
};

// A block of rows by a panel.
class Task {
 public:
  Task(const Shared& shared, int64_t batch, int64_t block, int64_t panel, Worker& worker)
      : shared_(shared),
        product_(shared.product),
        scratch_(worker.scratch),
        panel_(panel),
        columns_(columns_of(product_.panels, panel)),
        addresses_(shared.epilogue) {
    const int64_t all_tiles = ceil_div(product_.rows.count, kTileRows);
    const int64_t first_tile = all_tiles * block / shared.blocks;
    const int64_t first_row = first_tile * kTileRows;
    tiles_ = all_tiles * (block + 1) / shared.blocks - first_tile;
    rows_ = std::min(product_.rows.count - first_row, tiles_ * kTileRows);
    first_sum_ = batch * product_.rows.count + first_row;
    find_rows(first_row);
    tile_.a = shared.a + product_.batches.offset(product_.batches.a, batch);
    tile_.columns = columns_.end - columns_.begin;
    find_panel(batch, worker);
    tile_.a_step = depth_->a_step;
    tile_.b_step = product_.few_rows ? product_.column_step : depth_->b_step;
  }

  void run() {
    tile_.segments_end = depth_->segments.data();
    for (int chunk = 0; chunk < length(depth_->chunks); ++chunk) {
      tile_.segments = tile_.segments_end;
      tile_.segments_end = depth_->segments.data() + depth_->chunks[chunk].end;
      tile_.accumulate = chunk;
      run_chunk(depth_->chunks[chunk].length, chunk + 1 == length(depth_->chunks));
    }
  }

 private:
  void find_rows(int64_t first_row) {
    const plan::Axes& axes = product_.rows;
    for (int64_t i = 0; i < rows_;) {
      const int64_t in_run = (first_row + i) % axes.extents.back();
      const int64_t end = std::min(rows_, i + axes.extents.back() - in_run);
      for (int64_t at = axes.offset(axes.a, first_row + i); i < end; at += axes.a.back()) {
        row_offsets_[i++] = at;
      }
    }
  }

  void find_panel(int64_t batch, Worker& worker) {
    const int64_t number = batch * product_.panels.parts + panel_;
    if (shared_.packed != nullptr) {
      tile_.b = shared_.packed + number * product_.packing->panel_bytes;
    } else if (product_.few_rows || (product_.in_place && tile_.columns % product_.lanes == 0)) {
      tile_.b = shared_.b + product_.batches.offset(product_.batches.b, batch) +
                columns_.begin * product_.column_step;
      depth_ = &*product_.in_place;
    } else {
      char* panel = scratch_ + product_.panel_at;
      tile_.b = panel;
      if (worker.held_product == shared_.frame.products && worker.held_panel == number) return;
      pack(*product_.packing, shared_.frame, batch, panel_, panel, scratch_ + product_.staging_at);
      worker.held_product = shared_.frame.products;
      worker.held_panel = number;
    }
  }

  void run_chunk(int64_t steps, bool is_last) {
    const auto kernel = shared_.frame.kernel<plan::TileFunction>(
        product_.tiles[product_.few_rows ? 0 : (tile_.columns - 1) / product_.lanes]);
    // While a chunk of a packed weight is in use, the tiles between them fetch the next one.
    const int64_t streamed = shared_.packed != nullptr ? depth_->b_step : 0;
    tile_.prefetch_step = std::min(plan::kLine, ceil_div(streamed, tiles_));
    tile_.prefetch = tile_.b + tile_.segments->b + steps * streamed;
    // With one chunk, sums that the epilogue has had are not needed again, and make room.
    const bool keeps_sums = depth_->chunks.size() > 1;
    // Tiles are of nearly equal height: a last one of a single row would be as slow as a full one.
    const int64_t height = rows_ / tiles_;
    const int64_t taller_tiles = rows_ % tiles_;
    int64_t unfinished = 0;  // The first row that the epilogue has not had.
    for (int64_t t = 0, row = 0; t < tiles_; ++t) {
      const int64_t first_kept = keeps_sums ? 0 : unfinished;
      const int64_t end = row + height + (t < taller_tiles ? 1 : 0);
      tile_.rows = end - row;
      tile_.row_offsets = &row_offsets_[row];
      tile_.c = scratch_ + (row - first_kept) * product_.sums_row_bytes;
      for (int64_t next = end;
           product_.fetched_bytes > 0 && next < std::min(rows_, end + kTileRows); ++next) {
        prefetch(tile_.a + row_offsets_[next], product_.fetched_bytes);
      }
      if (is_last && !product_.epilogue.streamed.empty()) {
        prefetch(product_.epilogue, shared_.epilogue, {first_sum_ + row, first_sum_ + end},
                 columns_);
      }
      kernel(&tile_);
      tile_.prefetch += tile_.prefetch_step * steps;
      row = end;
      if (is_last && (row == rows_ || row - unfinished >= plan::kEpilogueRows)) {
        finish({std::exchange(unfinished, row), row}, first_kept);
      }
    }
  }

  // The epilogue addresses the sums as if all were in memory, so their base is moved back to match.
  void finish(Range rows, int64_t first_kept) {
    for (const int place : product_.sums) {
      addresses_[place] =
          as_number(scratch_) - (first_sum_ + first_kept + panel_) * product_.sums_row_bytes;
    }
    run_loop(product_.epilogue, shared_.frame, addresses_,
             {first_sum_ + rows.begin, first_sum_ + rows.end}, columns_,
             scratch_ + product_.staging_at);
  }

  const Shared& shared_;
  const plan::Product& product_;
  char* scratch_;
  int64_t panel_;
  Range columns_;
  int64_t tiles_, rows_;
  int64_t first_sum_;  // The block's first row, counted through all batches.
  const plan::Depth* depth_ = &product_.packed;
  plan::TileArguments tile_{};
  std::array<int64_t, plan::kMaxBlockRows> row_offsets_;
  Addresses addresses_;
};

}  // namespace

void pack_all(const plan::Packing& packing, char* to, const Frame& frame, Team& team, int threads) {
  const int64_t panels = packing.panels.parts;
  const int64_t batches = packing.transforms ? 1 : packing.batches.count;
  team.run(threads, batches * panels, [&](int64_t task, int thread) {
    pack(packing, frame, task / panels, task % panels, to + task * packing.panel_bytes,
         frame.workers[thread].scratch);
  });
}

void run_product(const plan::Product& product, Frame& frame, Team& team, int threads) {
  ++frame.products;
  const char* packed = product.weight >= 0 ? frame.weights[product.weight].get() : nullptr;
  if (packed == nullptr && product.packs_first) {
    static auto& weights_packed = metrics::counter("weights_packed");
    if (product.packing->transforms) ++weights_packed;
    pack_all(*product.packing, frame.spare, frame, team, threads);
    packed = frame.spare;
  }
  const plan::Product::Tasks tasks = packed != nullptr ? product.tasks_if_packed : product.tasks;
  const Shared shared{product, frame,        frame.pointer(product.a), frame.pointer(product.b),
                      packed,  tasks.blocks, {product.epilogue, frame}};
  const int64_t panels = product.panels.parts;
  const int64_t others = product.batches.count * panels;
  team.run(threads, others * tasks.blocks, [&](int64_t i, int thread) {
    const int64_t block = tasks.rows_outermost ? i / others : i % tasks.blocks;
    const int64_t other = tasks.rows_outermost ? i % others : i / tasks.blocks;
    Task(shared, other / panels, block, other % panels, frame.workers[thread]).run();
  });
}

}  // namespace lazuli::rt
