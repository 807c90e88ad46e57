// Many strings of bytes that differ in few of their numbers, such as one model's plans for all its
// shapes. What rows of one *form* share is stored once, and a row has only its distinct numbers.
#pragma once

#include <string_view>

#include "package/format.h"

namespace lazuli::package {

// A cell is one number as base/serialize.h writes it: it ends with its first byte below 0x80. Text
// has longer runs of others, which are cut here.
constexpr size_t kLongestCell = 8;

inline std::string_view take_cell(std::string_view& bytes) {
  size_t size = 0;
  for (bool goes_on = true; goes_on && size < std::min(bytes.size(), kLongestCell); ++size)
    goes_on = (bytes[size] & 0x80) != 0;
  const std::string_view cell = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return cell;
}

struct Form {
  std::string shared;
  // For each hole: the shared bytes before it, and which of a row's cells fills it.
  std::vector<int32_t> gaps, columns;

  auto fields() { return std::tie(shared, gaps, columns); }
};

// LZ77, since a form repeats itself from layer to layer.
struct Compressed {
  static constexpr int64_t kMostBytes = 1 << 28;
  std::string literals;
  // In threes: how many literals come next, and then the distance and the length of a repeat.
  std::vector<int32_t> steps;

  auto fields() { return std::tie(literals, steps); }
};

// Reads nothing of the blob until a row is asked for. It throws Malformed.
class TableReader {
 public:
  TableReader(const Table& table, std::string_view blob);

  [[nodiscard]] int64_t rows() const { return std::ssize(starts_) - 1 - forms_; }
  [[nodiscard]] std::string row(int64_t number) const;

 private:
  [[nodiscard]] std::string_view entry(int64_t number) const {
    return blob_.substr(starts_[number], starts_[number + 1] - starts_[number]);
  }

  std::string_view blob_;
  int64_t forms_;
  Words starts_{0};  // Of the forms, and then of the rows.
};

}  // namespace lazuli::package
