#pragma once

#include <string>
#include <vector>

#include "observe/metrics.h"

// Time by kernel. Only traces compiled while it is enabled are measured.
namespace lazuli::profile {

struct Totals {
  metrics::Counter nanoseconds = 0;
  int64_t calls = 0;
  double flops = 0;
  double bytes = 0;
};

bool enabled();
void enable(bool on);

// Adds its lifetime to a kernel's totals.
class Sample {
 public:
  Sample(const std::string& kernel, double flops, double bytes);

 private:
  metrics::Stopwatch stopwatch_;
};

struct Row {
  std::string kernel;
  int64_t calls, nanoseconds;
  double flops, bytes;
};
// Returns the totals so far, and starts again from zero.
std::vector<Row> take();

}  // namespace lazuli::profile
