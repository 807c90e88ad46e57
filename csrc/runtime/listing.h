#pragma once

#include "runtime/event.h"

// What a trace compiles to, as text. Each call lowers it anew, and touches no cache.
namespace lazuli::runtime {

// `format` is "text", "dot" or "stablehlo". With `passes`, the graph is given as lowered and
// after each pass. With a `platform`, it is what XLA would be given there.
std::string graph_listing(const Snapshot& snapshot, const std::string& format,
                          const std::string& title, bool passes, const std::string& platform);

// Its loops, plan or kernels, as cpu::listing gives them for each distinct piece.
std::string cpu_listing(const Snapshot& snapshot, const std::string& form, bool example);

}  // namespace lazuli::runtime
