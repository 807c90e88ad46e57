#pragma once

#include "ir/executable.h"
#include "lower/lower.h"

namespace lazuli::runtime {

// A trace, ready to run. Whoever may run it holds a reference; eviction drops only the cache's.
struct Compiled {
  std::unique_ptr<ir::Executable> executable;  // Null if ATen is to replay the trace.
  std::vector<int> output_slots;
  lower::Assumptions assumptions;
  std::string defect;  // Why there is no executable, if that is a fault of ours.
};
using CompiledRef = std::shared_ptr<const Compiled>;

// Thread-safe. A hit runs no pass.
CompiledRef find_or_compile(const trace::Trace& trace);

// Runs ATen operator by operator.
CompiledRef replayed();

// The graph that the trace compiles to.
std::string graph_text(const trace::Trace& trace);

void clear_trace_cache();

}  // namespace lazuli::runtime
