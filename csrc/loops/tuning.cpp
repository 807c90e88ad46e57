#include "loops/tuning.h"

#include "plan/split.h"

namespace lazuli::loops {

// Costs are in vector multiply-adds, of which a core does two a cycle.
WinogradChoice choose_winograd(const WinogradCandidate& convolution, const Target& target) {
  // With fewer channels, the transforms cost more than the products that they save.
  constexpr int64_t kFewestChannels = 32;
  // For each element: read from main memory, and written to the last cache and read back.
  constexpr double kFromMemory = 1.3;
  constexpr double kThroughCache = 1.1;
  // Winograd is less accurate, and takes more memory: it has to win clearly.
  constexpr double kMargin = 0.9;
  const auto [images, height, width, channels, filters, constant_filter, is_filter_grad] =
      convolution;
  if (!target.allows_winograd || std::min(channels, filters) < kFewestChannels) return {};
  const double lanes = target.lanes();
  const auto weights = static_cast<double>(channels * filters);
  double best =
      9 * weights * std::max(static_cast<double>(images * height * width) / lanes, kFromMemory);
  WinogradChoice choice;
  for (const int tile : {2, 4}) {
    const double points = (tile + 2) * (tile + 2);
    const int64_t rows = images * ceil_div(height, tile) * ceil_div(width, tile);
    const auto tiles = static_cast<double>(rows);
    const bool in_chunks =
        !is_filter_grad && winograd_chunk(tile, rows, channels, filters, target) > 0;
    double cost = points * tiles * static_cast<double>(channels + filters) * kThroughCache;
    if (in_chunks && !constant_filter) {
      // A tile of fewer rows is no faster. The filter is transposed, and then spread over the
      // points.
      cost += weights * (points * (std::max<double>(tiles, plan::kTileRows) + 5) + 100) / lanes;
    } else {
      cost += points * weights *
              (constant_filter ? std::max(tiles / lanes, kFromMemory) + 0.25 * kFromMemory
                               : tiles / lanes + 2 * kThroughCache);
    }
    if (cost >= kMargin * best) continue;
    best = cost;
    choice = {tile, in_chunks || constant_filter};
  }
  return choice;
}

int64_t winograd_chunk(int tile, int64_t rows, int64_t channels, int64_t filters,
                       const Target& target) {
  // A smaller transform stays in cache as a whole.
  constexpr int64_t kMostBytesWhole = 3 << 20;
  // Shorter sums spend as long on their results as on multiplying.
  constexpr int64_t kFewestChannels = 24;
  const int64_t point_bytes = int64_t{tile + 2} * (tile + 2) * size_of(DType::F32);
  const int64_t width = target.panel(DType::F32);
  const int64_t tasks = ceil_div(filters, width) * ceil_div(rows, 2 * plan::kTileRows);
  if (point_bytes * channels * filters <= kMostBytesWhole || tasks < target.threads) return 0;
  int64_t chunk = std::min(
      channels, std::max(target.l2_bytes / 3 / (point_bytes * width), 2 * kFewestChannels));
  while (channels % chunk != 0) --chunk;
  return chunk >= kFewestChannels ? chunk : 0;
}

// The transforms of a band stay in cache, and reuse one another's memory.
int64_t winograd_band(WinogradChoice choice, int64_t tiles, int64_t channels, int64_t filters,
                      const Target& target) {
  // For each thread: with fewer, a band would not pay for reading the filter again.
  constexpr int64_t kFewestTiles = 96;
  const int64_t tile_bytes =
      (channels + filters) * (choice.tile + 2) * (choice.tile + 2) * size_of(DType::F32);
  const int64_t band = std::max(kFewestTiles, 4 * target.l2_bytes / tile_bytes) * target.threads;
  // A filter's gradient would use a whole transform again.
  return tiles <= (choice.gemm_transforms ? 2 : 32) * band ? tiles : band;
}

// A core does two vector multiply-adds a cycle, and waits about three for each line of b.
double gemm_cycles(const GemmSize& size, int b_element_bytes, const Target& target) {
  const auto b_rows = static_cast<double>(size.batches * size.depth);
  const auto padded = static_cast<double>(round_up(size.columns, target.panel(size.dtype)));
  return b_rows *
         std::max(static_cast<double>(size.columns * size.rows) / target.lanes(size.dtype) / 2,
                  3 * padded * b_element_bytes / plan::kLine);
}

int64_t split_k(const GemmSize& size, const Target& target) {
  // Adding up the parts then costs under a hundredth of making them.
  constexpr int64_t kShortestPart = 256;
  const int64_t most = size.depth / kShortestPart;
  // Operands that lie across the sum are read a sliver at a time, again for each tile and panel. In
  // parts that fit the cache, they come from memory once. That is for narrow GEMMs: the sums of
  // a wide one would be larger than its operands.
  const bool across =
      std::min(size.a_step, size.b_step) > size_of(size.dtype) && size.rows > plan::kTileRows;
  const int64_t fitting = ceil_div(size.depth * (size.a_step + size.b_step), target.l2_bytes / 2);
  const bool narrow = std::min(size.rows, size.columns) <= kShortestPart;
  if (across && narrow && most >= 4 && fitting >= 4) return std::min(fitting, most);

  // Each panel goes through all of the left operand, which so deep a sum pushes out of every cache.
  constexpr int64_t kCachedDepth = 2048;
  if (size.depth >= 4 * kCachedDepth && size.columns > 4 * target.panel(size.dtype) &&
      size.rows * size.depth * size_of(size.dtype) > 16 * target.l2_bytes &&
      size.columns <= kCachedDepth) {
    return size.depth / kCachedDepth;
  }

  // A GEMM is shared out by its register tiles. With too few of those, the sum is cut as well.
  const int64_t threads =
      plan::threads_for(gemm_cycles(size, size_of(size.dtype), target), target.threads);
  const bool has_narrow_panels =
      size.rows <= target.few_rows() && size.b_step <= size_of(size.dtype);
  const int64_t tiles = size.batches * ceil_div(size.rows, plan::kTileRows) *
                        ceil_div(size.columns, has_narrow_panels ? target.lanes(size.dtype)
                                                                 : target.panel(size.dtype));
  return std::max<int64_t>(std::min(plan::pieces_to_even_out(tiles, threads), most), 1);
}

// Where each step of the sum reads another cache line, or the sum jumps after a few lines, a tile
// misses the cache and the prefetcher, and runs at half its speed or less. A copy costs about what
// 40 columns do.
bool copies_left(const GemmSize& size, const Target& target) {
  constexpr int64_t kFewestColumns = 192;
  // Lines this far apart fall into few sets of the cache, however few they are.
  constexpr int64_t kFarApart = 1024;
  constexpr int64_t kShortRun = 4 * plan::kLine;
  // The windows of a convolution overlap, so their copy can be many times larger than its input.
  constexpr int64_t kMostBytes = 64 << 20;
  const int64_t columns = size.columns * size.batches_sharing_a;
  const int64_t bytes = size.rows * size.depth * size_of(size.dtype);
  const bool is_scattered =
      size.a_step > size_of(size.dtype) ||
      (size.even_depth < size.depth && size.even_depth * size.a_step <= kShortRun &&
       size.depth * size.a_step > 2 * kShortRun);
  const bool misses = size.a_step >= kFarApart ||
                      (is_scattered && bytes > target.l2_bytes && columns >= 2 * kFewestColumns);
  return misses && columns >= kFewestColumns && size.rows >= plan::kTileRows &&
         (!size.a_overlaps || size.batches / size.batches_sharing_a * bytes <= kMostBytes);
}

// Vectors multiply pairs twice as fast as floats, and matrix registers several times.
bool pays_to_pair(const GemmSize& size, bool copies_a, bool copies_b, bool b_is_weight,
                  const Target& target) {
  // Copying an element from main memory takes as long as vectors save on this many products.
  constexpr int64_t kUsesWorthACopy = 64;
  const bool is_thin = std::min(size.rows, size.columns) < 2 * int64_t{Target::kMatrixSide} ||
                       size.depth < Target::kMatrixSide;
  if (!target.multiplies_pairs || is_thin) return false;
  // A weight that is copied is also packed at each run, and no longer once.
  return target.has_matrices ||
         ((!copies_a || size.columns >= kUsesWorthACopy) &&
          (!copies_b || size.rows >= (b_is_weight ? 2 : 1) * kUsesWorthACopy));
}

// x86's wide vectors multiply pairs 1.6 times as fast as floats, or more. Rounding and judging an
// element, of either operand, takes as long as that saves on about a hundred products.
bool pays_to_round(const GemmSize& size, const Target& target) {
  constexpr int64_t kFewestUses = 128;
  // A shorter sum saves less than it costs to store and scale its result apart.
  constexpr int64_t kShortestSum = 128;
  return target.vector_bytes >= 32 && size.depth >= kShortestSum &&
         size.rows * size.columns >= kFewestUses * (size.rows + size.columns);
}

// A block's scores stay in the first-level cache. A gradient sums over a block's queries, and
// long sequences read their keys from afar once for each block: both want more queries.
AttentionBlocks attention_blocks(int64_t heads, int64_t queries, int64_t keys, int64_t features,
                                 DType dtype, bool is_grad, const Target& target) {
  constexpr int64_t kQueriesInABlock = 32;
  constexpr int64_t kScoreBytes = 20 << 10;
  const int64_t panel = target.panel(dtype);
  const bool wants_more = is_grad || keys * features * size_of(dtype) > target.l2_bytes / 2;
  const int64_t most = round_up((wants_more ? 2 : 1) * kQueriesInABlock, panel);
  const int64_t blocks = std::max(ceil_div(queries, most), ceil_div(target.threads, heads));
  return {round_up(ceil_div(queries, blocks), panel),
          round_up(kScoreBytes / (round_up(kQueriesInABlock, panel) * size_of(dtype)),
                   plan::kTileRows)};
}

int64_t parts_of_keys(int64_t tasks, int64_t keys, const Target& target) {
  // Reading fewer takes no longer than joining the parts does.
  constexpr int64_t kFewestKeys = 128;
  return std::clamp<int64_t>(keys / kFewestKeys, 1,
                             plan::pieces_to_even_out(tasks, target.threads));
}

}  // namespace lazuli::loops
