// A GEMM whose Winograd filter is transformed in scratch memory, a chunk of channels at a time. Its
// whole transform would be four times its size. A task has a block of rows, and one panel of every
// point of the transform.
#include "loops/winograd.h"

#include "cpu/select/selector.h"

namespace lazuli::cpu {

plan::For in_chunks_of_channels(Selector& s, const loops::Gemm& work, plan::Gemm gemm,
                                int64_t channels) {
  using loops::Access;
  using plan::Place;
  using plan::Span;
  constexpr int64_t kBytes = size_of(DType::F32);
  const int by_panels = length(s.fors);
  const int by_rows = by_panels + 1;
  const int by_chunks = by_panels + 2;
  const int64_t width = gemm.panel_columns;
  const int64_t points = gemm.batches.count;
  const int64_t depth = work.operands.extent_of(loops::kDepth);
  const auto in_scratch = [](int64_t offset, Dims strides) {
    return Access{.variable = loops::kScratch,
                  .dtype = DType::F32,
                  .offset = offset / kBytes,
                  .strides = std::move(strides)};
  };

  // The sums of all points share the cache with the transform and with the rows.
  const int64_t tiles = ceil_div(gemm.rows.count, plan::kTileRows);
  const int64_t most_tiles =
      std::clamp<int64_t>(s.target.l2_bytes / 3 / (points * plan::kTileRows * gemm.sums_row_bytes),
                          4, plan::kMaxBlockRows / plan::kTileRows);
  const int64_t rows = ceil_div(tiles, ceil_div(tiles, most_tiles)) * plan::kTileRows;
  // Scratch memory holds the taps, the points, and the sums.
  const int64_t taps_bytes = 9 * channels * gemm.sums_row_bytes;
  // A line between the points keeps their stores out of one set of the cache.
  const int64_t point_bytes = channels * gemm.sums_row_bytes + plan::kLine;
  const int64_t sums_at = taps_bytes + points * point_bytes;

  // A chunk is copied as [channel, tap, column]. A flipped filter's taps are copied as they lie.
  Access filter = work.operands.accesses[1];
  const int64_t channel_step = filter.strides[work.operands.axes() - 2];
  filter.strides = {channel_step, std::abs(work.taps[0]), std::abs(work.taps[1]),
                    filter.strides.back()};
  filter.moves.emplace_back(plan::position_at(by_chunks), channel_step);
  loops::winograd::Square taps{in_scratch(0, {9 * width, 1}), {3 * width, width}};
  for (int i = 0; i < 2; ++i) {
    if (work.taps[i] >= 0) continue;
    filter.offset += 2 * work.taps[i];
    taps.first.offset += 2 * taps.strides[i];
    taps.strides[i] = -taps.strides[i];
  }
  loops::Nest copy{{channels, 3, 3, gemm.columns},
                   {loops::kDepth, loops::kDepth, loops::kDepth, loops::kColumn}};
  Access to = in_scratch(0, {9 * width, 3 * width, width, 1});
  to.moves.emplace_back(plan::position_at(by_panels), -1);
  copy.store(to, copy.load(filter));
  const Span panel = Span::block_at(by_panels, gemm.columns);
  plan::Loop copying =
      as_loop(select_copying(s, std::move(copy)), {Span::whole(9 * channels), panel, {}});

  loops::Nest spread{{channels, width}, {loops::kOuter, loops::kOuter}};
  const int64_t point = point_bytes / kBytes;
  loops::winograd::transform(
      spread, loops::winograd::filter_matrix(work.winograd_tile), taps,
      {in_scratch(taps_bytes, {width, 1}), {(work.winograd_tile + 2) * point, point}});
  plan::Loop transform = as_loop(select_nest(s, std::move(spread), 2, 1));

  // The same chunk of the next panel, if the filter is dense.
  Place next = gemm.b;
  next.offset += width * gemm.column_step;
  next.moves.insert(next.moves.end(), {{plan::position_at(by_panels), gemm.column_step},
                                       {plan::position_at(by_chunks), taps_bytes / channels}});
  const bool is_dense = gemm.column_step == 9 * depth * kBytes;
  gemm.partial = {{Place::Scratch, 0, sums_at},
                  rows * gemm.sums_row_bytes,
                  std::move(next),
                  is_dense ? taps_bytes : 0};
  gemm.prefetch = {.row_bytes = channels * gemm.depth.a_step};
  gemm.a.moves.push_back({plan::position_at(by_chunks), gemm.depth.a_step});
  gemm.b = {Place::Scratch, 0, taps_bytes};
  gemm.batches.b.back() = point_bytes;
  gemm.column_step = 0;
  gemm.window = {Span::block_at(by_rows, gemm.rows.count), panel, Span::block_at(by_chunks, depth)};

  // Lanes past the last column are computed and dropped; zeros keep them from being slow denormals.
  plan::Alloc alloc{sums_at + points * rows * gemm.sums_row_bytes,
                    gemm.columns % gemm.kernels.lanes != 0 ? taps_bytes : 0};
  plan::For blocks{{Span::whole(gemm.rows.count), rows, plan::kTileRows, 1, true}};
  plan::For panels{{Span::whole(gemm.columns), width, width, 1, true}};
  alloc.body = plan::seq_of(
      plan::For{{Span::whole(depth), channels, channels},
                {},
                plan::seq_of(std::move(copying), std::move(transform), std::move(gemm))});
  blocks.body = plan::seq_of(std::move(alloc));
  panels.body = plan::seq_of(std::move(blocks));
  return panels;
}

}  // namespace lazuli::cpu
