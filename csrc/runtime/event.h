#pragma once

#include "base/settings.h"
#include "runtime/compile.h"

// What observers are told. They hear of every compile, and of every run while they watch.
namespace lazuli::runtime {

// Why a trace was run.
struct Ending {
  enum Cause : uint8_t {
    Sync,
    HostRead,
    HostWrite,
    Optimizer,
    Bound,
    Check,     // An index or a divisor had to be checked before backward or the optimizer.
    Library,   // `op` had to run at once, by design.
    Fallback,  // `op` had to run at once, for want of generated code.
    Collective,
    Thread,       // Another thread needed one of its storages.
    Capture,      // It is a captured call.
    Compile,      // It is a graph from torch.compile.
    CompileInput  // Such a graph needed its results.
  };
  Cause cause;
  const trace::Operator* op = nullptr;
};

// A trace with what its compile assumed. It keeps no machine code alive.
struct Snapshot {
  trace::Trace trace;
  std::vector<bool> varying;
  std::vector<std::pair<int, ir::Word>> fixed;
  int64_t settings = 0;
};

struct Event {
  Ending ending;
  const Source* source = nullptr;  // Of the ending.
  std::shared_ptr<Snapshot> snapshot;
  CompiledRef compiled;
  bool first_run = false;
  bool is_watched = false;
  int64_t start_ns = 0;
  int64_t run_ns = 0;
  bool was_replayed = false;  // ATen ran it.
  // These only while observers watch.
  std::vector<int64_t> kernel_ns;
  int64_t bytes_taken = 0;  // From the pool, for its results and its work.
};

inline std::atomic<int> watchers = 0;
inline bool is_watched() {
  return watchers.load(std::memory_order_relaxed) > 0 || settings::dump_file;
}

// It takes the GIL.
inline void (*publish)(Event event) = [](Event) {};  // NOLINT(performance-*): a sink.

}  // namespace lazuli::runtime
