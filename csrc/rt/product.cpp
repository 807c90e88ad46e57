// Drives the register tiles of a product.
#include <array>
#include <utility>

#include "observe/metrics.h"
#include "rt/product.h"

namespace lazuli::rt {
namespace {

// What the tasks of one run of a product share.
struct Shared {
  Shared(const plan::Product& product, Frame& frame, const char* packed)
      : product(product),
        tasks(packed != nullptr ? product.tasks_if_packed : product.tasks),
        frame(frame),
        a(frame.pointer(product.a)),
        b(frame.pointer(product.b)),
        packed(packed),
        number(++frame.products),
        epilogue(product.epilogue, frame) {}

  [[nodiscard]] int64_t count() const {
    return tasks.parts * product.batches.count * tasks.groups.parts * tasks.blocks;
  }

  const plan::Product& product;
  const plan::Product::Tasks& tasks;
  const Frame& frame;
  const char* a;
  const char* b;
  const char* packed;  // All panels, if they were packed beforehand.
  int64_t number;
  Addresses epilogue;
};

// A block of rows by a group of panels.
class Task {
 public:
  Task(const Shared& shared, int64_t number, Worker& worker)
      : shared_(shared), product_(shared.product), worker_(worker), scratch_(worker.scratch) {
    const plan::Product::Tasks& tasks = shared.tasks;
    const auto next_digit = [&](int64_t radix) {
      return radix == 1 ? 0 : std::exchange(number, number / radix) % radix;
    };
    block_ = next_digit(tasks.blocks);
    panels_ = tasks.groups.part(next_digit(tasks.groups.parts));
    batch_ = next_digit(product_.batches.count);
    const auto [first_row, end] =
        plan::Cut{product_.rows.count, tasks.parts * tasks.blocks, product_.tile_rows}.part(
            number * tasks.blocks + block_);
    rows_ = end - first_row;
    tiles_ = ceil_div(rows_, product_.tile_rows);
    first_sum_ = batch_ * product_.rows.count + first_row;
    find_rows(product_.rows, {first_row, end}, row_offsets_.data());
    tile_.a = shared.a + product_.batches.offset(product_.batches.a, batch_);
    tile_.row_step = product_.rows.a.back();
    tile_.sums_step = product_.sums_row_bytes;
    tile_.matrix_words = product_.matrix_words;
    b_ = shared.b + product_.batches.offset(product_.batches.b, batch_);
  }

  void run() {
    const int64_t group = batch_ * product_.panels.parts + panels_.begin;
    const bool is_held = worker_.held_product == shared_.number && worker_.held_group == group;
    look_ahead();
    if (product_.blocks) find_row_tables(*product_.blocks);
    const int64_t whole_panels = std::min(panels_.end, product_.panels.size / product_.panels.unit);
    for (int64_t first = panels_.begin; first < panels_.end; first += at_once_) {
      // A narrower last panel has a kernel of its own.
      at_once_ = std::clamp<int64_t>(whole_panels - first, 1, product_.panels_at_once);
      const plan::Depth& depth = find_panels(first, is_held);
      tile_.a_step = depth.a_step;
      tile_.b_step = product_.few_rows ? product_.column_step : depth.b_step;
      tile_.segments_end = depth.segments.data();
      for (int chunk = 0; chunk < length(depth.chunks); ++chunk) {
        tile_.segments = tile_.segments_end;
        tile_.segments_end = depth.segments.data() + depth.chunks[chunk].end;
        tile_.accumulate = depth.resumes ? -chunk : chunk;
        const int64_t steps = depth.chunks[chunk].length;
        product_.blocks ? run_in_registers(*product_.blocks, steps)
                        : run_chunk(depth, steps, chunk + 1 == length(depth.chunks));
      }
    }
    worker_.held_product = shared_.number;
    worker_.held_group = group;
  }

 private:
  // Each step of a tile fetches a few bytes of what a later task will miss: its share of the next
  // group, or if there is only one, the next block of rows.
  void look_ahead() {
    tile_.prefetch = b_;
    if (product_.few_rows) return;
    const plan::Product::Tasks& tasks = shared_.tasks;
    const int64_t panel_bytes = product_.packing->panel_bytes;
    const int64_t width = panels_.end - panels_.begin;
    int64_t bytes = width * panel_bytes / tasks.blocks;
    if (tasks.groups.parts * product_.batches.count == 1) {
      if (!product_.a_is_dense) return;
      bytes = rows_ * product_.rows.a.back();
      tile_.prefetch = tile_.a + row_offsets_[0] + bytes;
    } else if (shared_.packed != nullptr) {
      tile_.prefetch = shared_.packed +
                       (batch_ * product_.panels.parts + panels_.end) * panel_bytes +
                       block_ * bytes;
    } else if (product_.b_is_dense) {
      tile_.prefetch = b_ + panels_.end * panel_bytes + block_ * bytes;
    } else {
      return;
    }
    const int64_t steps = width * tiles_ * (panel_bytes / product_.packing->row_bytes);
    tile_.prefetch_step = std::min(plan::kLine, ceil_div(bytes, steps));
  }

  const plan::Depth& find_panels(int64_t first, bool is_held) {
    columns_ = {columns_of(product_.panels, first).begin,
                columns_of(product_.panels, first + at_once_ - 1).end};
    tile_.columns = columns_.end - columns_.begin;
    if (shared_.packed == nullptr &&
        (product_.few_rows || (product_.in_place && tile_.columns % product_.lanes == 0))) {
      tile_.b = b_ + columns_.begin * product_.column_step;
      tile_.panel_step = product_.panels.unit * product_.column_step;
      return *product_.in_place;
    }
    tile_.panel_step = product_.packing->panel_bytes;
    if (shared_.packed != nullptr) {
      tile_.b = shared_.packed + (batch_ * product_.panels.parts + first) * tile_.panel_step;
      return product_.packed;
    }
    char* panels = scratch_ + product_.panel_at + (first - panels_.begin) * tile_.panel_step;
    tile_.b = panels;
    for (int64_t i = 0; i < at_once_ && !is_held; ++i) {
      pack(*product_.packing, shared_.frame, batch_, first + i, panels + i * tile_.panel_step,
           scratch_ + product_.staging_at);
    }
    return product_.packed;
  }

  [[nodiscard]] plan::TileFunction kernel_among(std::span<const int32_t> kernels) const {
    const int64_t width = std::min(tile_.columns, product_.panels.unit);
    return shared_.frame.kernel<plan::TileFunction>(
        kernels[product_.few_rows ? 0 : (width - 1) / product_.lanes]);
  }

  void find_row_tables(const plan::Blocks& blocks) {
    for (int i = 0; i < length(blocks.rows); ++i) {
      find_rows(blocks.rows[i], {first_sum_, first_sum_ + rows_},
                &row_tables_[i * plan::kMaxBlockRows]);
    }
  }

  void run_in_registers(const plan::Blocks& blocks, int64_t steps) {
    for (int i = 0; i < length(blocks.places); ++i) {
      places_[i] =
          shared_.frame.resolve(blocks.places[i]) + columns_.begin * blocks.column_steps[i];
    }
    tile_.places = places_.data();
    tile_.row_tables = row_tables_.data();
    tile_.literals = blocks.literals.data();
    tile_.row_offsets = row_offsets_.data();
    tile_.rows = rows_;
    kernel_among(blocks.kernels)(&tile_);
    tile_.prefetch += tile_.prefetch_step * steps * tiles_ * at_once_;
  }

  [[nodiscard]] int64_t end_of_even_rows(int64_t row) const {
    const int64_t run = product_.rows.extents.back();
    return std::min({rows_, row + product_.tile_rows, row + run - (first_sum_ + row) % run});
  }

  void run_chunk(const plan::Depth& depth, int64_t steps, bool is_last) {
    const auto kernel = kernel_among(product_.tiles);
    // With one chunk, sums that the epilogue has had are not needed again, and make room.
    const bool keeps_sums = depth.chunks.size() > 1;
    // The next panel would not fit beside so deep a one, but its own next chunk does.
    if (keeps_sums && shared_.packed != nullptr) {
      tile_.prefetch_step = std::min(plan::kLine, ceil_div(depth.b_step, tiles_));
      tile_.prefetch = tile_.b + tile_.segments->b + steps * depth.b_step;
    }
    const int64_t fetched_bytes =
        columns_.begin == panels_.begin * product_.panels.unit ? product_.fetched_bytes : 0;
    // Rows of several panels are long enough as they come.
    const int64_t epilogue_rows = product_.panels_at_once > 1 ? 1 : plan::kEpilogueRows;
    int64_t unfinished = 0;  // The first row that the epilogue has not had.
    Streams streams;
    for (int64_t row = 0; row < rows_;) {
      const int64_t first_kept = keeps_sums ? 0 : unfinished;
      const int64_t end =
          product_.matrix_words > 0 ? end_of_even_rows(row) : end_of_call(product_, row, rows_);
      tile_.rows = end - row;
      tile_.row_offsets = &row_offsets_[row];
      tile_.c = scratch_ + (row - first_kept) * product_.sums_row_bytes;
      for (int64_t next = end;
           fetched_bytes > 0 && next < std::min(rows_, end + product_.tile_rows); ++next) {
        prefetch(tile_.a + row_offsets_[next], fetched_bytes);
      }
      if (is_last)
        streams.fetch(product_.epilogue, shared_.epilogue, {first_sum_ + row, first_sum_ + end},
                      columns_);
      kernel(&tile_);
      tile_.prefetch +=
          tile_.prefetch_step * steps *
          (product_.rows_at_once > 0 ? ceil_div(tile_.rows, plan::kTileRows) * at_once_ : 1);
      row = end;
      if (is_last && (row == rows_ || row - unfinished >= epilogue_rows)) {
        run_epilogue(product_, shared_.frame, shared_.epilogue,
                     scratch_ + (unfinished - first_kept) * product_.sums_row_bytes,
                     {first_sum_ + unfinished, first_sum_ + row}, columns_,
                     scratch_ + product_.staging_at);
        unfinished = row;
      }
    }
  }

  const Shared& shared_;
  const plan::Product& product_;
  Worker& worker_;
  char* scratch_;
  const char* b_;
  int64_t batch_, block_, tiles_, rows_;
  int64_t first_sum_;  // The block's first row, counted through all batches.
  Range panels_;
  int64_t at_once_ = 1;  // The panels that `columns_` are.
  Range columns_{};
  plan::TileArguments tile_{};
  std::array<int64_t, plan::kMaxBlockRows> row_offsets_;
  std::array<int64_t, plan::kMaxRowTables * plan::kMaxBlockRows> row_tables_;
  std::array<int64_t, plan::kMaxRowTables + 1> places_;
};

const char* kept_panels(const plan::Product& product, const Frame& frame) {
  return product.weight >= 0 ? frame.weights[product.weight].get() : nullptr;
}

}  // namespace

void run_product(const plan::Product& product, Frame& frame, Team& team, int threads) {
  const char* packed = kept_panels(product, frame);
  if (packed == nullptr && product.chunked) return run_chunked(product, frame, team, threads);
  if (packed == nullptr && product.packs_first()) {
    static auto& weights_packed = metrics::counter("weights_packed");
    ++weights_packed;
    pack_all(*product.packing, frame.spare, frame, team, threads);
    packed = frame.spare;
  }
  const Shared shared(product, frame, packed);
  team.run(threads, shared.count(),
           [&](int64_t task, int thread) { Task(shared, task, frame.workers[thread]).run(); });
}

void run_merged(std::span<const plan::Launch> launches, Frame& frame, Team& team) {
  std::array<std::optional<Shared>, plan::kMaxMerged> all;
  int64_t count = 0;
  int threads = 1;
  for (int i = 0; i < length(launches); ++i) {
    const auto& product = std::get<plan::Product>(launches[i].work);
    count += all[i].emplace(product, frame, kept_panels(product, frame)).count();
    threads = std::max(threads, launches[i].threads);
  }
  team.run(threads, count, [&](int64_t task, int thread) {
    int i = 0;
    for (; task >= all[i]->count(); ++i) task -= all[i]->count();
    Task(*all[i], task, frame.workers[thread]).run();
  });
}

}  // namespace lazuli::rt
