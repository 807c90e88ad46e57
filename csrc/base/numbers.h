// Small helpers on integers and containers. Unlike dims.h, it needs nothing of LLVM.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

namespace lazuli {

using DimsRef = std::span<const int64_t>;
using Words = std::vector<int64_t>;

template <class Container>
int length(const Container& items) {
  return static_cast<int>(items.size());
}

template <class Container, class T>
bool contains(const Container& items, const T& item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

template <class Container>
auto reversed(Container& items) {
  struct Range {
    Container& items;
    [[nodiscard]] auto begin() const { return items.rbegin(); }
    [[nodiscard]] auto end() const { return items.rend(); }
  };
  return Range{items};
}

inline int64_t product(DimsRef values) {
  return std::accumulate(values.begin(), values.end(), int64_t{1}, std::multiplies<>());
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

inline uint64_t hash_mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 29);
}

struct HashWords {
  using is_transparent = void;
  size_t operator()(DimsRef words) const {
    return std::accumulate(words.begin(), words.end(), uint64_t{words.size()}, hash_mix);
  }
};

struct EqualWords {
  using is_transparent = void;
  bool operator()(DimsRef a, DimsRef b) const {
    return std::equal(a.begin(), a.end(), b.begin(), b.end());
  }
};

}  // namespace lazuli
