#include "package/routines.h"

namespace lazuli::package {
namespace {

// A key with its position, which breaks ties. Both fit one word unless the key has 64 bits.
struct NarrowItems {
  using Key = int32_t;
  static int64_t item(Key key, int64_t position) { return int64_t{key} << 32 | position; }
  static int64_t position(int64_t item) { return item & UINT32_MAX; }
};
template <class K>
struct WideItems {
  using Key = K;
  static std::pair<Key, int64_t> item(Key key, int64_t position) { return {key, position}; }
  static int64_t position(std::pair<Key, int64_t> item) { return item.second; }
};

template <class Items>
void sort_rows(const RoutineCall& call) {
  // A heap of the least so far is faster than a selection while few items get into it.
  constexpr int64_t kItemsForEachInAHeap = 64;
  const int64_t size = call.sizes[1];
  const int64_t count = call.sizes[2];
  call.for_rows(call.sizes[0], size, [&](int64_t begin, int64_t end) {
    std::vector<decltype(Items::item(0, 0))> items(size);
    const auto wanted = items.begin() + count;
    for (int64_t row = begin; row < end; ++row) {
      const auto* keys = reinterpret_cast<const Items::Key*>(call.operands[0]) + row * size;
      for (int64_t i = 0; i < size; ++i) items[i] = Items::item(keys[i], i);
      if (count * kItemsForEachInAHeap <= size) {
        std::partial_sort(items.begin(), wanted, items.end());
      } else {
        std::nth_element(items.begin(), wanted, items.end());
        std::sort(items.begin(), wanted);
      }
      std::transform(items.begin(), wanted,
                     reinterpret_cast<int64_t*>(call.results[0]) + row * count, Items::position);
    }
  });
}

}  // namespace

void argsort(const RoutineCall& call) {
  if (call.sizes[3] == sizeof(int64_t)) return sort_rows<WideItems<int64_t>>(call);
  call.sizes[1] <= UINT32_MAX ? sort_rows<NarrowItems>(call) : sort_rows<WideItems<int32_t>>(call);
}

}  // namespace lazuli::package
