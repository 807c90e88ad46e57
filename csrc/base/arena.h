#pragma once

#include <cstdint>
#include <map>
#include <set>

namespace lazuli {

// Gives out offsets in one block of memory, the best fit first.
class Arena {
 public:
  int64_t take(int64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) {
      const bool open_end =
          !holes_.empty() && holes_.rbegin()->first + holes_.rbegin()->second == size;
      const int64_t offset = open_end ? holes_.rbegin()->first : size;
      if (open_end) close(offset);
      size = offset + bytes;
      return offset;
    }
    const int64_t offset = best->second;
    if (const int64_t room = close(offset); room > bytes) open(offset + bytes, room - bytes);
    return offset;
  }

  void give_back(int64_t offset, int64_t bytes) {
    if (holes_.contains(offset + bytes)) bytes += close(offset + bytes);
    const auto next = holes_.lower_bound(offset);
    if (next != holes_.begin() && std::prev(next)->first + std::prev(next)->second == offset) {
      offset = std::prev(next)->first;
      bytes += close(offset);
    }
    open(offset, bytes);
  }

  int64_t size = 0;

 private:
  void open(int64_t offset, int64_t bytes) {
    holes_[offset] = bytes;
    by_size_.emplace(bytes, offset);
  }

  // Returns the size of the hole that was there.
  int64_t close(int64_t offset) {
    const int64_t bytes = holes_.extract(offset).mapped();
    by_size_.erase({bytes, offset});
    return bytes;
  }

  std::map<int64_t, int64_t> holes_;               // Sizes by offset.
  std::set<std::pair<int64_t, int64_t>> by_size_;  // Sizes with their offsets.
};

}  // namespace lazuli
