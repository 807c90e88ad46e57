#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>

#include "base/numbers.h"

namespace lazuli::fx {

// A few words from all over some memory, which show whether much of it has been rewritten.
class Sample {
 public:
  explicit Sample(std::span<const char> memory) {
    const int64_t words = std::ssize(memory) / kWord;
    for (count_ = 0; count_ < std::min<int64_t>(words, kMost); ++count_) {
      const int64_t parts = std::min<int64_t>(words, kMost);
      const int64_t begin = words * count_ / parts;
      const int64_t size = words * (count_ + 1) / parts - begin;
      // Even steps would all fall into one column.
      const auto skipped = static_cast<int64_t>(hash_mix(1, count_) % size);
      Probe& probe = probes_[count_];
      // A zero stays as it is when a pruned weight is scaled.
      for (int64_t i = 0; i < size && (probe.word & kWithoutSigns) == 0; ++i) {
        probe.place = memory.data() + (begin + (skipped + i) % size) * kWord;
        probe.word = read(probe.place);
      }
    }
  }

  [[nodiscard]] bool holds() const {
    uint64_t changed = 0;
    for (int i = 0; i < count_; ++i) changed |= read(probes_[i].place) ^ probes_[i].word;
    return changed == 0;
  }

 private:
  static constexpr int64_t kWord = sizeof(uint64_t);
  static constexpr uint64_t kWithoutSigns = 0x7FFF7FFF7FFF7FFF;  // For floats of any width.
  // Each is a cache miss at every call. So many miss a change to a tenth of the floats once in 800.
  static constexpr int kMost = 32;

  static uint64_t read(const char* place) {
    uint64_t word = 0;
    std::memcpy(&word, place, kWord);
    return word;
  }

  struct Probe {
    const char* place = nullptr;
    uint64_t word = 0;
  };
  std::array<Probe, kMost> probes_;
  int count_;
};

}  // namespace lazuli::fx
