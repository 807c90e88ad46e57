#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <map>
#include <string>

namespace lazuli::metrics {

using Counter = std::atomic<int64_t>;

// The reference stays valid for ever, so hot paths look it up once.
Counter& counter(const std::string& name);
std::map<std::string, int64_t> counters();
void reset();

// Adds the nanoseconds of its lifetime to a counter.
class Stopwatch {
 public:
  explicit Stopwatch(Counter& total) : total_(total) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { total_ += elapsed(); }

  [[nodiscard]] int64_t elapsed() const {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  Counter& total_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace lazuli::metrics
