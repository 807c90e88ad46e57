// The table of counters and timers.
#include "observe/metrics.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "base/fork.h"

namespace lazuli::metrics {
namespace {

ForkSafeMutex table_mutex;

struct Table {
  std::map<std::string, Counter> counters;
  std::map<std::string, Timer> timers;
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

}  // namespace

void Timer::add(int64_t nanoseconds) {
  const auto value = static_cast<uint64_t>(std::max<int64_t>(nanoseconds, kSteps));
  const int power = static_cast<int>(std::bit_width(value)) - 1;
  const uint64_t step = (value >> (power - std::countr_zero(unsigned{kSteps}))) - kSteps;
  ++buckets_[power * kSteps + step];
  total_ += nanoseconds;
  for (int64_t seen = max_; seen < nanoseconds && !max_.compare_exchange_weak(seen, nanoseconds);) {
  }
}

void Timer::reset() {
  for (Counter& bucket : buckets_) bucket = 0;
  total_ = 0;
  max_ = 0;
}

Timer::Summary Timer::summary() const {
  const int64_t count = std::accumulate(buckets_.begin(), buckets_.end(), int64_t{0});
  const auto percentile = [&](int64_t percent) {
    int64_t below = 0;
    for (int i = 0; i < std::ssize(buckets_); ++i) {
      below += buckets_[i];
      if (below * 100 < count * percent) continue;
      const double middle = std::ldexp(1 + (i % kSteps + 0.5) / kSteps, i / kSteps);
      return std::min<int64_t>(std::llround(middle), max_);
    }
    return max_.load();
  };
  return {count, total_, percentile(50), percentile(90), percentile(99), max_};
}

Counter& counter(const std::string& name) {
  const std::scoped_lock lock(table_mutex);
  return table().counters[name];
}

Timer& timer(const std::string& name) {
  const std::scoped_lock lock(table_mutex);
  return table().timers[name];
}

std::map<std::string, int64_t> counters() {
  const std::scoped_lock lock(table_mutex);
  return {table().counters.begin(), table().counters.end()};
}

std::map<std::string, Timer::Summary> timers() {
  const std::scoped_lock lock(table_mutex);
  std::map<std::string, Timer::Summary> summaries;
  for (const auto& [name, timer] : table().timers) summaries[name] = timer.summary();
  return summaries;
}

void reset() {
  const std::scoped_lock lock(table_mutex);
  for (auto& [name, value] : table().counters) value = 0;
  for (auto& [name, timer] : table().timers) timer.reset();
}

}  // namespace lazuli::metrics
