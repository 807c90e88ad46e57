#pragma once

#include <optional>

#include "base/numbers.h"

namespace lazuli::runtime {

// Finds tandem repeats in a sequence, such as a model's equal layers among the calls of a trace.
class Repeats {
 public:
  struct Run {
    int period;
    int end;  // It may lie inside a period.
  };

  explicit Repeats(Words symbols);
  // The longest run of at least two periods that starts at `begin` and stops by `end`.
  [[nodiscard]] std::optional<Run> run_at(int begin, int end) const;

 private:
  [[nodiscard]] uint64_t hash_of(int begin, int count) const {
    return prefixes_[begin + count] - prefixes_[begin] * powers_[count];
  }

  Words symbols_;
  std::vector<int> next_;                    // The next place of the same symbol.
  std::vector<uint64_t> prefixes_, powers_;  // Of a rolling hash, as in Rabin-Karp.
};

}  // namespace lazuli::runtime
