// Drives the micro-kernels of a GEMM.
#include <array>
#include <utility>

#include "executor/frame.h"

namespace lazuli::executor {
namespace {

using plan::Gemm;
using plan::kTileRows;

// Writes the offset in a of each of these rows.
void find_rows(const plan::Axes& axes, Range rows, int64_t* offsets) {
  const int64_t run = axes.extents.back();
  const int64_t step = axes.a.back();
  for (int64_t row = rows.begin; row < rows.end;) {
    const int64_t end = axes.count == run ? rows.end : std::min(rows.end, row + run - row % run);
#pragma GCC unroll 4
    for (int64_t at = axes.offset(axes.a, row); row < end; ++row, at += step) *offsets++ = at;
  }
}

// A block of rows, which is multiplied by some panels of one batch after another.
class Block {
 public:
  Block(const Gemm& gemm, Frame& frame, Range rows)
      : gemm_(gemm),
        frame_(frame),
        fused_(std::get_if<Gemm::InRegisters>(&gemm.epilogue)),
        epilogue_(std::get_if<plan::Nest>(&gemm.epilogue)),
        a_(frame.pointer(gemm.a)),
        b_(frame.pointer(gemm.b)),
        first_row_(rows.begin),
        rows_(rows.size()),
        tiles_(gemm.kernels.matrix_words > 0 ? ceil_div(rows_, gemm.kernels.tile_rows)
                                             : ceil_div(rows_, kTileRows)),
        sums_(frame.free),
        places_(fused_ != nullptr ? fused_->places : epilogue_->places, frame) {
    find_rows(gemm.rows, rows, row_offsets_.data());
    tile_.row_step = gemm.rows.a.back();
    tile_.sums_step = gemm.sums_row_bytes;
    tile_.matrix_words = gemm.kernels.matrix_words;
    tile_.prefetch = b_;
  }

  // `number` is the block's in its part of the rows.
  void run_group(int64_t batch, Range columns, int64_t number) {
    enter(batch);
    // Each step of a tile fetches a few bytes of what a later task will miss: its share of the next
    // group, or if there is only one, the next block of rows.
    if (gemm_.tasks.prefetched != Gemm::Tasks::Nothing) {
      const int64_t panels = ceil_div(columns.size(), gemm_.panel_columns);
      const bool of_rows = gemm_.tasks.prefetched == Gemm::Tasks::NextBlock;
      const int64_t bytes =
          of_rows ? rows_ * gemm_.rows.a.back() : panels * gemm_.panel_bytes / gemm_.tasks.blocks;
      tile_.prefetch = of_rows ? tile_.a + row_offsets_[0] + bytes
                               : batch_b_ + columns.end * gemm_.column_step + number * bytes;
      tile_.prefetch_step =
          std::min(plan::kLine, ceil_div(bytes, panels * tiles_ * gemm_.panel_steps));
    }
    const std::pair group(&gemm_, batch * gemm_.columns + columns.begin);
    const bool is_held = std::exchange(frame_.held, group) == group;
    for (int64_t first = columns.begin; first < columns.end; first = columns_.end) {
      take_panels({first, columns.end});
      const plan::Depth& depth = gemm_.repack && first >= gemm_.repack->first_column
                                     ? repacked(batch, columns.begin, is_held)
                                     : gemm_.depth;
      tile_.a_step = depth.a_step;
      tile_.b_step = depth.b_step;
      tile_.segments_end = depth.segments.data();
      for (int chunk = 0; chunk < length(depth.chunks); ++chunk) {
        tile_.segments = tile_.segments_end;
        tile_.segments_end = depth.segments.data() + depth.chunks[chunk].end;
        tile_.accumulate = depth.resumes ? -chunk : chunk;
        const int64_t steps = depth.chunks[chunk].length;
        if (gemm_.prefetch.next_chunk) {
          tile_.prefetch_step = std::min(plan::kLine, ceil_div(depth.b_step, tiles_));
          tile_.prefetch = tile_.b + tile_.segments->b + steps * depth.b_step;
        }
        multiply(steps, depth.chunks.size() > 1, chunk + 1 == length(depth.chunks),
                 first == columns.begin);
      }
    }
  }

  // All batches. `depth` is one segment, whose start the places have gone to.
  void run_window(Range columns, Range depth) {
    const plan::Segment segment{0, 0, depth.size()};
    tile_.segments = &segment;
    tile_.segments_end = &segment + 1;
    tile_.a_step = gemm_.depth.a_step;
    tile_.b_step = gemm_.depth.b_step;
    const std::optional<Gemm::Partial>& partial = gemm_.partial;
    if (partial) {
      sums_ = frame_.pointer(partial->sums);
      tile_.accumulate = gemm_.depth.resumes ? -depth.begin : depth.begin;
      tile_.prefetch = frame_.pointer(partial->prefetched);
      tile_.prefetch_step =
          ceil_div(partial->prefetched_bytes, gemm_.batches.count * tiles_ * depth.size());
    }
    for (int64_t batch = 0; batch < gemm_.batches.count; ++batch) {
      enter(batch);
      for (int64_t first = columns.begin; first < columns.end; first = columns_.end) {
        take_panels({first, columns.end});
        multiply(depth.size(), partial.has_value(), !partial || depth.end == gemm_.window[2].size,
                 true);
      }
      if (partial) sums_ += partial->batch_bytes;
    }
  }

 private:
  void enter(int64_t batch) {
    tile_.a = a_ + gemm_.batches.offset(gemm_.batches.a, batch);
    batch_b_ = b_ + gemm_.batches.offset(gemm_.batches.b, batch);
    first_sum_ = batch * gemm_.rows.count + first_row_;
    for (int i = 0; fused_ != nullptr && i < length(fused_->rows); ++i)
      find_rows(fused_->rows[i], {first_sum_, first_sum_ + rows_},
                &row_tables_[i * plan::kMaxBlockRows]);
  }

  // As many from the start of these columns as one call does. A narrower last one goes alone.
  void take_panels(Range left) {
    const int64_t width = gemm_.panel_columns;
    at_once_ =
        left.size() < 2 * width ? 1 : std::min(left.size() / width, gemm_.kernels.panels_at_once);
    columns_ = {left.begin, std::min(left.begin + at_once_ * width, left.end)};
    tile_.columns = columns_.size();
    tile_.b = batch_b_ + left.begin * gemm_.column_step;
    tile_.panel_step = width * gemm_.column_step;
  }

  const plan::Depth& repacked(int64_t batch, int64_t first_in_group, bool is_held) {
    const int64_t first = columns_.begin / gemm_.panel_columns;
    tile_.panel_step = gemm_.panel_bytes;
    char* panels = frame_.free + gemm_.tasks.panels_at +
                   (first - first_in_group / gemm_.panel_columns) * tile_.panel_step;
    tile_.b = panels;
    for (int64_t i = 0; i < at_once_ && !is_held; ++i) {
      pack(gemm_.repack->packing, frame_, batch, first + i, panels + i * tile_.panel_step,
           frame_.free + gemm_.tasks.staging_at);
    }
    return gemm_.repack->depth;
  }

  // One chunk of the depth. Sums that the epilogue has had make room, unless it `keeps_sums`.
  void multiply(int64_t steps, bool keeps_sums, bool is_last, bool is_first_panel) {
    const Gemm::MicroKernels& kernels = gemm_.kernels;
    const int64_t vectors = (std::min(tile_.columns, gemm_.panel_columns) - 1) >>
                            std::countr_zero<uint64_t>(kernels.lanes);
    const auto kernel =
        frame_.kernel<plan::TileFunction>(kernels.by_vectors[kernels.along_depth ? 0 : vectors]);
    if (fused_ != nullptr) return multiply_and_finish(kernel, steps);
    // Rows of several panels are long enough as they come.
    const int64_t epilogue_rows = kernels.panels_at_once > 1 ? 1 : plan::kEpilogueRows;
    int64_t unfinished = 0;  // The first row that the epilogue has not had.
    Streams streams;
    for (int64_t row = 0; row < rows_;) {
      const int64_t first_kept = keeps_sums ? 0 : unfinished;
      const int64_t end = end_of_call(row);
      tile_.rows = end - row;
      tile_.row_offsets = &row_offsets_[row];
      tile_.c = sums_ + (row - first_kept) * gemm_.sums_row_bytes;
      if (is_first_panel && gemm_.prefetch.row_bytes > 0) prefetch_rows({row, end});
      if (is_last)
        streams.fetch(*epilogue_, places_, {first_sum_ + row, first_sum_ + end}, columns_);
      kernel(&tile_);
      tile_.prefetch += tile_.prefetch_step * steps *
                        (kernels.rows_at_once > 0 ? ceil_div(tile_.rows, kTileRows) * at_once_ : 1);
      row = end;
      if (is_last && (row == rows_ || row - unfinished >= epilogue_rows)) {
        finish(sums_ + (unfinished - first_kept) * gemm_.sums_row_bytes,
               {first_sum_ + unfinished, first_sum_ + row});
        unfinished = row;
      }
    }
  }

  void multiply_and_finish(plan::TileFunction kernel, int64_t steps) {
    std::array<int64_t, plan::kMaxFusedPlaces> places;
    for (int i = 0; i < places_.size(); ++i)
      places[i] = places_[i] + columns_.begin * fused_->column_steps[i];
    tile_.places = places.data();
    tile_.row_tables = row_tables_.data();
    tile_.literals = fused_->literals.data();
    tile_.row_offsets = row_offsets_.data();
    tile_.rows = rows_;
    kernel(&tile_);
    tile_.prefetch += tile_.prefetch_step * steps * tiles_ * at_once_;
  }

  [[nodiscard]] int64_t end_of_call(int64_t row) const {
    const Gemm::MicroKernels& kernels = gemm_.kernels;
    const int64_t left = rows_ - row;
    if (kernels.matrix_words > 0) {
      const int64_t run = gemm_.rows.extents.back();
      return row + std::min({left, kernels.tile_rows, run - (first_sum_ + row) % run});
    }
    if (kernels.rows_at_once == 0) return row + ceil_div(left, ceil_div(left, kTileRows));
    return left <= kernels.rows_at_once + plan::kStrayRows ? rows_ : row + kernels.rows_at_once;
  }

  void prefetch_rows(Range now) const {
    const char* a = tile_.a + (gemm_.partial ? gemm_.batches.a.back() : 0);
    const Range next =
        gemm_.partial ? now : Range{now.end, std::min(rows_, now.end + gemm_.kernels.tile_rows)};
    for (int64_t row = next.begin; row < next.end; ++row)
      prefetch(a + row_offsets_[row], gemm_.prefetch.row_bytes);
  }

  // `rows` count through all batches, and the sums of the first of them are at `sums`.
  void finish(const char* sums, Range rows) {
    // The epilogue addresses the sums as if all were in memory, so their base is moved back to
    // match.
    const int64_t* column_strides = &epilogue_->strides.back() + 1 - places_.size();
    for (int i = 0; i < places_.size(); ++i) {
      if (epilogue_->places[i].base != plan::Place::Own) continue;
      places_[i] =
          as_number(sums) - rows.begin * gemm_.sums_row_bytes - columns_.begin * column_strides[i];
    }
    run_nest(*epilogue_, frame_, places_, rows, columns_, frame_.free + gemm_.tasks.staging_at);
  }

  const Gemm& gemm_;
  Frame& frame_;
  const Gemm::InRegisters* fused_;  // One of these two is null.
  const plan::Nest* epilogue_;
  const char *a_, *b_, *batch_b_ = nullptr;
  int64_t first_row_, rows_, tiles_;
  int64_t first_sum_ = 0;  // The block's first row, counted through all batches.
  char* sums_;
  Range columns_;
  int64_t at_once_ = 1;  // The panels that `columns_` are.
  plan::TileArguments tile_{};
  Addresses places_;  // Of the epilogue.
  std::array<int64_t, plan::kMaxBlockRows> row_offsets_;
  std::array<int64_t, plan::kMaxRowTables * plan::kMaxBlockRows> row_tables_;
};

}  // namespace

void run_task(const Gemm& gemm, Frame& frame, int64_t task) {
  if (const plan::Window& window = gemm.window; !window.empty()) {
    Block(gemm, frame, frame.resolve(window[0]))
        .run_window(frame.resolve(window[1]), frame.resolve(window[2]));
    return;
  }
  const Gemm::Tasks& tasks = gemm.tasks;
  const auto next_digit = [&](int64_t radix) {
    return radix == 1 ? 0 : std::exchange(task, task / radix) % radix;
  };
  const int64_t block = next_digit(tasks.blocks);
  const Range columns = tasks.groups.part(next_digit(tasks.groups.parts));
  const int64_t batch = next_digit(gemm.batches.count);
  const plan::Cut rows{gemm.rows.count, tasks.parts * tasks.blocks, gemm.kernels.tile_rows};
  Block(gemm, frame, rows.part(task * tasks.blocks + block)).run_group(batch, columns, block);
}

}  // namespace lazuli::executor
