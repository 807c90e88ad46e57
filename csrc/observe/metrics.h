// Counters and timers, by name.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>

namespace lazuli::metrics {

using Counter = std::atomic<int64_t>;

inline int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A histogram of durations, in constant memory. Thread-safe.
class Timer {
 public:
  struct Summary {
    int64_t count, total, p50, p90, p99, max;  // In nanoseconds; percentiles are within 7%.
  };

  void add(int64_t nanoseconds);
  void reset();
  [[nodiscard]] Summary summary() const;

 private:
  static constexpr int kSteps = 8;  // Buckets for each power of two.
  std::array<Counter, 64 * kSteps> buckets_{};
  Counter total_ = 0;
  Counter max_ = 0;
};

// The references stay valid for ever, so hot paths look them up once.
Counter& counter(const std::string& name);
Timer& timer(const std::string& name);

std::map<std::string, int64_t> counters();
std::map<std::string, Timer::Summary> timers();
void reset();

// Adds its lifetime to a timer.
class Stopwatch {
 public:
  explicit Stopwatch(Timer& timer) : timer_(timer) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { timer_.add(elapsed()); }

  [[nodiscard]] int64_t elapsed() const { return now_ns() - start_ns; }

  const int64_t start_ns = now_ns();

 private:
  Timer& timer_;
};

}  // namespace lazuli::metrics
