#include "observe/metrics.h"

#include <mutex>

namespace lazuli::metrics {
namespace {

struct Table {
  std::mutex mutex;
  std::map<std::string, Counter> counters;
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

}  // namespace

Counter& counter(const std::string& name) {
  const std::scoped_lock lock(table().mutex);
  return table().counters[name];
}

std::map<std::string, int64_t> counters() {
  const std::scoped_lock lock(table().mutex);
  return {table().counters.begin(), table().counters.end()};
}

void reset() {
  const std::scoped_lock lock(table().mutex);
  for (auto& [name, value] : table().counters) value = 0;
}

}  // namespace lazuli::metrics
