#include "observe/profile.h"

#include <mutex>
#include <utility>

namespace lazuli::profile {
namespace {

std::atomic<bool> is_enabled = false;
std::mutex mutex;

std::map<std::string, Totals>& totals() {
  static auto* const instance = new std::map<std::string, Totals>;
  return *instance;
}

metrics::Counter& count(const std::string& kernel, double flops, double bytes) {
  const std::scoped_lock lock(mutex);
  Totals& entry = totals()[kernel];
  ++entry.calls;
  entry.flops += flops;
  entry.bytes += bytes;
  return entry.nanoseconds;
}

}  // namespace

bool enabled() { return is_enabled.load(std::memory_order_relaxed); }
void enable(bool on) { is_enabled = on; }

Sample::Sample(const std::string& kernel, double flops, double bytes)
    : stopwatch_(count(kernel, flops, bytes)) {}

std::vector<Row> take() {
  const std::scoped_lock lock(mutex);
  std::vector<Row> rows;
  for (auto& [kernel, entry] : totals()) {
    if (entry.calls == 0) continue;
    rows.push_back({kernel, std::exchange(entry.calls, 0), entry.nanoseconds.exchange(0),
                    std::exchange(entry.flops, 0), std::exchange(entry.bytes, 0)});
  }
  return rows;
}

}  // namespace lazuli::profile
