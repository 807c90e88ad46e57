#pragma once

#include "runtime/event.h"

// What a trace compiles to, as text. Each call lowers it anew, and touches no cache.
namespace lazuli::runtime {

// `format` is "text", "dot" or "stablehlo". With `passes`, the graph is given as lowered and
// after each pass.
std::string graph_listing(const Snapshot& snapshot, const std::string& format,
                          const std::string& title, bool passes);

// The LLVM IR or the assembly of its kernels.
std::string kernel_listing(const Snapshot& snapshot, bool assembly);

}  // namespace lazuli::runtime
