#include "packager/tables.h"

#include <unordered_map>
#include <utility>

#include "package/table.h"

namespace lazuli::packager {
namespace {

void append_cell(std::string& bytes, uint64_t cell) {
  std::string_view all(reinterpret_cast<const char*>(&cell), sizeof(cell));
  bytes += package::take_cell(all);
}

// It takes the longest repeat among the last few places that started with the same bytes.
package::Compressed compressed(std::string_view bytes) {
  // A shorter repeat saves less than its step costs.
  constexpr size_t kShortest = 6;
  constexpr size_t kPlacesTried = 32;
  package::Compressed result;
  std::unordered_map<std::string_view, std::vector<size_t>> places;
  size_t done = 0;
  for (size_t at = 0; at + kShortest <= bytes.size(); ++at) {
    std::vector<size_t>& earlier = places[bytes.substr(at, kShortest)];
    std::pair<size_t, size_t> best;  // A length and a place.
    for (const size_t from :
         std::span(earlier).last(at < done ? 0 : std::min(earlier.size(), kPlacesTried))) {
      const std::string_view rest = bytes.substr(at);
      best = std::max(best,
                      {std::ranges::mismatch(rest, bytes.substr(from)).in1 - rest.begin(), from});
    }
    earlier.push_back(at);
    if (best.first == 0) continue;
    result.literals += bytes.substr(done, at - done);
    for (const size_t number : {at - done, at - best.second, best.first})
      result.steps.push_back(static_cast<int32_t>(number));
    done = at + best.first;
  }
  result.literals += bytes.substr(done);
  return result;
}

}  // namespace

void Row::cut(std::string_view bytes) {
  static_assert(package::kLongestCell == sizeof(uint64_t));
  cells.reserve(bytes.size());
  while (!bytes.empty()) {
    uint64_t cell = 0;
    for (int shift = 0; const uint8_t byte : package::take_cell(bytes))
      cell |= uint64_t{byte} << std::exchange(shift, shift + 8);
    cells.push_back(cell);
  }
}

void TableWriter::add(const Row& row) {
  const auto [entry, is_new] =
      numbers_.try_emplace({row.outline, row.cells.size()}, length(forms_));
  if (is_new) forms_.push_back({row.cells, std::vector<int32_t>(row.cells.size(), -1)});
  form_of_row_.push_back(entry->second);
  Form& form = forms_[entry->second];
  // The columns that this row splits off: by the old one, the first row's cell, and its own.
  std::map<std::tuple<int32_t, uint64_t, uint64_t>, int32_t> split;
  for (size_t i = 0; i < row.cells.size(); ++i) {
    const uint64_t cell = row.cells[i];
    int32_t& column = form.column_of[i];
    if (column >= 0 && std::ssize(form.columns[column]) == form.rows)
      form.columns[column].push_back(cell);
    if (cell == (column < 0 ? form.first[i] : form.columns[column].back())) continue;
    const auto [made, is_first] =
        split.try_emplace({column, form.first[i], cell}, length(form.columns));
    if (is_first) {
      std::vector<uint64_t> cells =
          column < 0 ? std::vector(form.rows + 1, form.first[i]) : form.columns[column];
      cells.back() = cell;
      form.columns.push_back(std::move(cells));
    }
    column = made->second;
  }
  ++form.rows;
}

package::Table TableWriter::finish(Blobs& blobs) const {
  package::Table table;
  std::string bytes;
  for (const Form& form : forms_) {
    package::Form stored;
    size_t filled = 0;
    for (size_t i = 0; i < form.first.size(); ++i) {
      if (form.column_of[i] < 0) {
        append_cell(stored.shared, form.first[i]);
        continue;
      }
      stored.gaps.push_back(static_cast<int32_t>(stored.shared.size() - filled));
      stored.columns.push_back(form.column_of[i]);
      filled = stored.shared.size();
    }
    const std::string entry = serialize(compressed(serialize(stored)));
    table.form_bytes.push_back(length(entry));
    bytes += entry;
  }
  Words written(forms_.size());
  for (const int32_t number : form_of_row_) {
    std::string entry = serialize(number);
    for (const std::vector<uint64_t>& column : forms_[number].columns)
      append_cell(entry, column[written[number]]);
    ++written[number];
    table.row_bytes.push_back(length(entry));
    bytes += entry;
  }
  table.blob = blobs.add(bytes);
  return table;
}

}  // namespace lazuli::packager
