#include "runtime/execute.h"

#include <ATen/Parallel.h>

#include "base/error.h"
#include "observe/metrics.h"
#include "runtime/routes.h"

namespace lazuli::runtime {
namespace {

bool run_generated(const trace::Trace& trace, const Compiled& compiled, trace::Memory& memory) {
  Small<char*, 16> outputs;
  for (const int slot : compiled.output_slots) {
    const trace::Slot& info = trace.slots[slot];
    outputs.push_back(info.input ? memory.buffers[slot].data : memory.make(slot, info.bytes));
  }
  std::span<const ir::Word> params = trace.params;
  std::vector<ir::Word> extended;
  if (!compiled.assumptions.digits.empty()) {
    extended = trace.params;
    compiled.assumptions.append_digits(extended);
    params = extended;
  }
  const int threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  return compiled.executable->run({memory.buffers, outputs, params, threads});
}

}  // namespace

std::optional<trace::Failure> execute(const trace::Trace& trace, const Compiled& compiled,
                                      trace::Memory& memory) {
  static auto& executions = metrics::counter("executions");
  static auto& replays = metrics::counter("replays");
  static auto& time = metrics::counter("execute_ns");
  const metrics::Stopwatch stopwatch(time);
  ++executions;
  bool done = false;
  try {
    done = compiled.executable && run_generated(trace, compiled, memory);
  } catch (const OutOfMemory&) {
    done = false;  // The replay needs less at a time, and finds the operator that cannot have it.
  }
  std::optional<trace::Failure> failure;
  if (!done) {
    ++replays;
    failure = replay(trace, memory);
  }
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    Derived* derived = memory.buffers[slot].derived;
    if (derived != nullptr && trace.slots[slot].written) derived->clear();
  }
  return failure;
}

void report_defect(const Compiled& compiled) {
  if (compiled.defect.empty()) return;
  const std::string call = "a whole trace: " + compiled.defect;
  refuse_if_strict(call);
  count_route(trace::Route::Fallback, "lazuli::compile", call);
}

}  // namespace lazuli::runtime
