// Lets neighbouring products of few rows that are independent, as a token's query, key and
// value are, run as one set of tasks. Threads then wait for one another once.
#include "cpu/select/selector.h"

namespace lazuli::cpu {
namespace {

using loops::Statement;
using loops::Variable;

bool overlap(const Variable& a, const Variable& b) {
  if (a.home != b.home) return false;
  if (a.home != Variable::Arena) return a.position == b.position;
  return a.position < b.position + b.bytes && b.position < a.position + a.bytes;
}

// Whether either writes memory that the other uses.
bool conflict(const loops::Program& program, const Statement& a, const Statement& b) {
  bool found = false;
  a.for_each_use([&](int mine, bool i_write) {
    b.for_each_use([&](int theirs, bool they_write) {
      found |=
          (i_write || they_write) && overlap(program.variables[mine], program.variables[theirs]);
    });
  });
  return found;
}

// With more rows, each thread does better to keep to its own.
bool is_mergeable(const plan::Launch& launch) {
  constexpr int64_t kMostRows = 2 * plan::kTileRows;
  const auto* product = std::get_if<plan::Product>(&launch.work);
  return product != nullptr && !launch.guard && launch.threads > 1 &&
         product->rows.count <= kMostRows && !product->chunked && !product->packs_first();
}

}  // namespace

void merge_products(Selector& s, std::span<const Statement* const> statements) {
  std::vector<plan::Launch>& launches = s.result.plan.launches;
  const auto is_in_bands = [&](int launch) {
    return std::ranges::any_of(s.result.plan.bands, [&](const plan::Bands& bands) {
      return bands.begin <= launch && launch < bands.end;
    });
  };
  for (int first = 0, next = 1; next < length(launches); ++next) {
    const auto is_in_the_way = [&](const Statement* earlier) {
      return conflict(s.program, *earlier, *statements[next]);
    };
    if (is_mergeable(launches[first]) && is_mergeable(launches[next]) &&
        next - first < plan::kMaxMerged && !is_in_bands(first) && !is_in_bands(next) &&
        std::ranges::none_of(statements.subspan(first, next - first), is_in_the_way)) {
      ++launches[first].merged;
    } else {
      first = next;
    }
  }
}

}  // namespace lazuli::cpu
