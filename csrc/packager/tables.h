// Writes what package/table.h reads.
#pragma once

#include "base/serialize.h"
#include "packager/blobs.h"
#include "packager/stored.h"

namespace lazuli::packager {

struct Row {
  Row() = default;
  // Rows get one form if their trees have the same kinds, and their lists the same lengths.
  explicit Row(auto value) {
    for_each_stored(value, [&](int tag, const auto& part) {
      outline = hash_mix(outline, tag);
      if constexpr (requires { part.size(); }) outline = hash_mix(outline, part.size());
    });
    cut(serialize(value));
  }

  uint64_t outline = 0;
  std::vector<uint64_t> cells;  // The bytes of each, from the lowest.

 private:
  void cut(std::string_view bytes);
};

class TableWriter {
 public:
  void add(const Row& row);
  package::Table finish(Blobs& blobs) const;

 private:
  // Cells that have been equal in all rows of the form so far share a column.
  struct Form {
    std::vector<uint64_t> first;
    std::vector<int32_t> column_of;  // For each cell; -1 while it is as in the first row.
    std::vector<std::vector<uint64_t>> columns;
    int64_t rows = 0;
  };

  std::vector<Form> forms_;
  std::map<std::pair<uint64_t, size_t>, int32_t> numbers_;  // By outline and cells.
  std::vector<int32_t> form_of_row_;
};

}  // namespace lazuli::packager
