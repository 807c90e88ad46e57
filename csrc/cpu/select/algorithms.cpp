// The choices that have to be made while a program is built: Winograd, and cutting deep sums.
#include "cpu/select/selector.h"

namespace lazuli::cpu {

// Costs are in vector multiply-adds, of which a core does two a cycle.
int CheapestAlgorithms::winograd_tile(const loops::WinogradCandidate& convolution) const {
  // With fewer channels, the transforms cost more than the products that they save.
  constexpr int64_t kFewestChannels = 32;
  // For each element: read from main memory, and written to the last cache and read back.
  constexpr double kFromMemory = 1.3;
  constexpr double kThroughCache = 1.1;
  // Winograd is less accurate, and takes more memory: it has to win clearly.
  constexpr double kMargin = 0.9;
  const auto [images, height, width, channels, filters, constant_filter] = convolution;
  if (!allows_winograd_ || std::min(channels, filters) < kFewestChannels) return 0;
  const double lanes = target_.lanes();
  const auto weights = static_cast<double>(channels * filters);
  double best =
      9 * weights * std::max(static_cast<double>(images * height * width) / lanes, kFromMemory);
  int best_tile = 0;
  for (const int tile : {2, 4}) {
    const double points = (tile + 2) * (tile + 2);
    const auto tiles = static_cast<double>(images * ceil_div(height, tile) * ceil_div(width, tile));
    double cost = points * tiles * static_cast<double>(channels + filters) * kThroughCache;
    cost += points * weights *
            (constant_filter ? std::max(tiles / lanes, kFromMemory) + 0.25 * kFromMemory
                             : tiles / lanes + 2 * kThroughCache);
    if (cost < kMargin * best) std::tie(best, best_tile) = std::pair(cost, tile);
  }
  return best_tile;
}

// A product is shared out by its register tiles. With too few of those, the sum is cut as well.
int64_t CheapestAlgorithms::depth_parts(const loops::ProductSize& size) const {
  // Adding up the parts then costs under a hundredth of making them.
  constexpr int64_t kShortestPart = 256;
  const int64_t threads = threads_for(product_cycles(size, size_of(size.dtype), target_), target_);
  const int64_t tiles = size.batches * ceil_div(size.rows, plan::kTileRows) *
                        ceil_div(size.columns, target_.panel(size.dtype));
  // Four tiles for each thread leave at most a fifth of the time to waiting.
  if (tiles % threads == 0 || tiles >= 4 * threads) return 1;
  return std::max<int64_t>(std::min(threads / std::gcd(tiles, threads), size.depth / kShortestPart),
                           1);
}

}  // namespace lazuli::cpu
