// Running a trace, and reporting how it went.
#pragma once

#include "runtime/event.h"
#include "runtime/trace_cache.h"
#include "trace/replay.h"

namespace lazuli::runtime {

struct Outcome {
  std::optional<trace::Failure> failure;
  std::optional<Event> event;
};

// Afterwards the written inputs hold their new contents, and `memory.made` the other outputs. On a
// failure, they hold what eager would have left when that operator raised. If it throws, no
// input has been written.
Outcome execute(const trace::Trace& trace, const CompiledRef& compiled, trace::Memory& memory,
                Ending ending);

// Tells observers, then throws the failure if there is one. It takes the GIL.
void conclude(Outcome outcome);

// Counts a trace that a fault of ours kept from compiling as a fallback. It takes the GIL.
void report_defect(const Compiled& compiled);

// Returns once a back end that queues its work has run it all.
void wait_for_back_end();

}  // namespace lazuli::runtime
