#include "package/table.h"

#include "base/serialize.h"

namespace lazuli::package {
namespace {

std::string expanded(const Compressed& compressed) {
  std::string bytes;
  std::string_view literals = compressed.literals;
  for (size_t i = 0; i + 2 < compressed.steps.size(); i += 3) {
    const size_t count = compressed.steps[i];
    const size_t distance = compressed.steps[i + 1];
    size_t left = compressed.steps[i + 2];
    if (count > literals.size() || distance == 0 || distance > bytes.size() + count ||
        left > Compressed::kMostBytes || bytes.size() + left > Compressed::kMostBytes)
      throw Malformed("a form repeats what it does not have");
    bytes.append(literals.substr(0, count));
    literals.remove_prefix(count);
    for (; left > 0; left -= std::min(left, distance))
      bytes.append(bytes, bytes.size() - distance, std::min(left, distance));
  }
  return bytes.append(literals);
}

}  // namespace

TableReader::TableReader(const Table& table, std::string_view blob)
    : blob_(blob), forms_(std::ssize(table.form_bytes)) {
  starts_.reserve(table.form_bytes.size() + table.row_bytes.size() + 1);
  for (const auto* sizes : {&table.form_bytes, &table.row_bytes}) {
    for (const int32_t bytes : *sizes) {
      if (bytes < 0 || bytes > std::ssize(blob) - starts_.back())
        throw Malformed("a table ends too early");
      starts_.push_back(starts_.back() + bytes);
    }
  }
}

std::string TableReader::row(int64_t number) const {
  std::string_view own = entry(forms_ + number);
  const auto form_number = deserialize<int64_t>(take_cell(own));
  if (form_number < 0 || form_number >= forms_) throw Malformed("a row has no form");
  const auto form = deserialize<Form>(expanded(deserialize<Compressed>(entry(form_number))));
  std::vector<std::string_view> cells;
  while (!own.empty()) cells.push_back(take_cell(own));

  std::string bytes;
  bytes.reserve(form.shared.size() + kLongestCell * form.gaps.size());
  std::string_view shared = form.shared;
  for (size_t i = 0; i < form.gaps.size(); ++i) {
    const size_t gap = form.gaps[i];
    if (gap > shared.size() || i >= form.columns.size() ||
        static_cast<size_t>(form.columns[i]) >= cells.size())
      throw Malformed("a row does not fit its form");
    bytes.append(shared.substr(0, gap)).append(cells[form.columns[i]]);
    shared.remove_prefix(gap);
  }
  return bytes.append(shared);
}

}  // namespace lazuli::package
