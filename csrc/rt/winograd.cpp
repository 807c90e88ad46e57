// A product with a large Winograd filter, which is transformed a chunk of channels at a time, in
// cache. Its whole transform would be four times its size.
#include "rt/product.h"

namespace lazuli::rt {
namespace {

using plan::kTileRows;

// A block of rows by a panel, at every point of the transform.
class ChunkedTask {
 public:
  ChunkedTask(const plan::Product& product, const Frame& frame, int64_t number, char* scratch)
      : product_(product),
        frame_(frame),
        chunked_(*product.chunked),
        scratch_(scratch),
        panel_(number / product.chunked->blocks),
        columns_(columns_of(product.panels, panel_)),
        rows_(plan::Cut{product.rows.count, product.chunked->blocks, kTileRows}.part(
            number % product.chunked->blocks)),
        a_(frame.pointer(product.a)) {
    find_rows(product.rows, rows_, row_offsets_.data());
  }

  void run() {
    const plan::Packing& packing = chunked_.packing;
    const int64_t points = product_.batches.count;
    const int64_t chunks = packing.batches.count;
    const int64_t rows = rows_.end - rows_.begin;
    const int64_t tiles = ceil_div(rows, kTileRows);
    const plan::Segment segment{0, 0, chunked_.channels};
    plan::TileArguments tile{.a_step = product_.packed.a_step,
                             .b_step = packing.row_bytes,
                             .columns = columns_.end - columns_.begin,
                             .segments = &segment,
                             .segments_end = &segment + 1,
                             .prefetch = a_,
                             .sums_step = product_.sums_row_bytes};
    if (product_.b_is_dense) {
      tile.prefetch = frame_.pointer(product_.b) + columns_.end * product_.column_step;
      tile.prefetch_step = ceil_div(packing.panel_bytes, points * tiles * chunked_.channels);
    }
    const auto kernel =
        frame_.kernel<plan::TileFunction>(product_.tiles[(tile.columns - 1) / product_.lanes]);
    const int64_t run_bytes = chunked_.channels * tile.a_step;
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      transform(chunk);
      tile.accumulate = chunked_.resumes ? -chunk : chunk;
      for (int64_t point = 0; point < points; ++point) {
        tile.a = a_ + point * product_.batches.a.back() + chunk * run_bytes;
        tile.b = scratch_ + chunked_.points_at + point * chunked_.point_bytes;
        char* sums = scratch_ + point * rows * product_.sums_row_bytes;
        for (int64_t row = 0; row < rows; row += tile.rows) {
          tile.rows = end_of_call(product_, row, rows) - row;
          tile.row_offsets = &row_offsets_[row];
          tile.c = sums + row * product_.sums_row_bytes;
          for (int64_t i = 0; i < tile.rows; ++i) {
            prefetch(tile.a + product_.batches.a.back() + tile.row_offsets[i], run_bytes);
          }
          kernel(&tile);
          tile.prefetch +=
              tile.prefetch_step * chunked_.channels * ceil_div(tile.rows, plan::kTileRows);
        }
        if (chunk + 1 < chunks) continue;
        const int64_t first = point * product_.rows.count + rows_.begin;
        run_epilogue(product_, frame_, {product_.epilogue, frame_}, sums, {first, first + rows},
                     columns_, scratch_ + chunked_.staging_at);
      }
    }
  }

 private:
  void transform(int64_t chunk) {
    pack(chunked_.packing, frame_, chunk, panel_, scratch_ + chunked_.panel_at,
         scratch_ + chunked_.staging_at);
    const plan::Loop& loop = chunked_.transform;
    Addresses addresses(loop, frame_);
    for (int i = 0; i < addresses.size(); ++i) addresses[i] += as_number(scratch_);
    run_loop(loop, frame_, addresses, {0, loop.rows()},
             {0, round_up(columns_.end - columns_.begin, product_.lanes)}, nullptr);
  }

  const plan::Product& product_;
  const Frame& frame_;
  const plan::Product::Chunked& chunked_;
  char* scratch_;
  int64_t panel_;
  Range columns_, rows_;
  const char* a_;
  std::array<int64_t, plan::kMaxBlockRows> row_offsets_;
};

}  // namespace

void run_chunked(const plan::Product& product, const Frame& frame, Team& team, int threads) {
  team.run(threads, product.panels.parts * product.chunked->blocks, [&](int64_t task, int thread) {
    ChunkedTask(product, frame, task, frame.workers[thread].scratch).run();
  });
}

}  // namespace lazuli::rt
