#pragma once

#include "runtime/trace_cache.h"
#include "trace/replay.h"

namespace lazuli::runtime {

// Afterwards the written inputs hold their new contents, and `memory.made` the other outputs. On a
// failure, they hold what eager would have left when that operator raised. It never takes the GIL.
std::optional<trace::Failure> execute(const trace::Trace& trace, const Compiled& compiled,
                                      trace::Memory& memory);

// Counts a trace that a fault of ours kept from compiling as a fallback. It takes the GIL.
void report_defect(const Compiled& compiled);

}  // namespace lazuli::runtime
