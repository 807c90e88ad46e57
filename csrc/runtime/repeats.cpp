#include "runtime/repeats.h"

#include <llvm/ADT/DenseMap.h>

namespace lazuli::runtime {

Repeats::Repeats(Words symbols)
    : symbols_(std::move(symbols)),
      next_(symbols_.size()),
      prefixes_(symbols_.size() + 1),
      powers_(symbols_.size() + 1, 1) {
  constexpr uint64_t kBase = 0x9E3779B97F4A7C15ULL;
  llvm::DenseMap<uint64_t, int> latest;
  for (int i = length(symbols_) - 1; i >= 0; --i) {
    // The map keeps the two largest keys for itself.
    const uint64_t key = static_cast<uint64_t>(symbols_[i]) >> 1;
    next_[i] = std::exchange(latest.try_emplace(key, length(symbols_)).first->second, i);
  }
  for (int i = 0; i < length(symbols_); ++i) {
    prefixes_[i + 1] = prefixes_[i] * kBase + symbols_[i];
    powers_[i + 1] = powers_[i] * kBase;
  }
}

std::optional<Repeats::Run> Repeats::run_at(int begin, int end) const {
  // A run whose first symbol is more frequent in a period is found from its next one.
  constexpr int kMostTries = 16;
  std::optional<Run> longest;
  int again = next_[begin];
  for (int tries = 0; tries < kMostTries && 2 * again - begin <= end; ++tries) {
    const int period = again - begin;
    const bool is_known = longest && again + period <= longest->end;
    if (!is_known && hash_of(begin, period) == hash_of(again, period)) {
      int stop = again + period;
      while (stop < end && symbols_[stop] == symbols_[stop - period]) ++stop;
      longest = {period, stop};
    }
    again = next_[again];
  }
  return longest;
}

}  // namespace lazuli::runtime
