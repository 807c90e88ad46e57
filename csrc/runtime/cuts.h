// Where a trace is cut into pieces that are planned, and cached, each by itself.
//
// A cut may change how a result is rounded, and a step must give the same bits at every call. So
// the cuts follow from the trace alone, and never from what has run before.
#pragma once

#include "runtime/liveness.h"

namespace lazuli::runtime {

// Tests set this to cut before every so many calls, whatever that costs.
inline std::atomic<int> forced_cut_interval = 0;

// The first call of each piece but the first, in order.
std::vector<int> find_cuts(const trace::Trace& trace, const Liveness& liveness);

}  // namespace lazuli::runtime
