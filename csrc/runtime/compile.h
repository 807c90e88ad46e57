#pragma once

#include "cpu/compile.h"
#include "ir/executable.h"
#include "runtime/platform.h"

namespace lazuli::runtime {

// What a back end has made of a trace, or of a piece of one.
struct Program {
  std::unique_ptr<ir::Executable> executable;
  std::vector<int> output_slots;
  lower::Assumptions assumptions;
  bool draws = false;
  std::vector<trace::SignatureRef> signatures;  // Its key in the cache names them by address.
};
using ProgramRef = std::shared_ptr<const Program>;

// A trace, ready to run. Whoever may run it holds a reference; eviction drops only the cache's.
struct Compiled {
  // One program, on some of the trace's slots and params.
  struct Stage {
    ProgramRef program;
    int first_node = 0, first_param = 0, params = 0;
    std::vector<int> slots;
    int64_t workspace = 0;  // Where its own starts, in that of the run.
  };
  // A slot that passes from one stage to a later one, and no further.
  struct Temporary {
    int slot;
    int first_stage, last_stage;
    int64_t offset = 0;  // In the workspace.
  };
  std::vector<Stage> stages;  // None if ATen is to replay the trace.
  std::vector<Temporary> temporaries;
  int64_t workspace_bytes = 0;
  std::vector<bool> taken_over;  // The inputs whose residence a program sees to.
  std::vector<bool> derived_from;
  lower::Assumptions assumptions;
  std::string defect;  // Why there are no stages, if that is a fault of ours.

  // How it came about.
  std::vector<bool> varying;
  int64_t settings = 0;
  bool was_evicted = false;  // The cache had held the same trace before.
  int64_t start_ns = 0;
  int64_t compile_ns = 0;
  mutable std::atomic<bool> unreported = false;

  [[nodiscard]] bool has_own_memory() const {
    return !stages.empty() && stages[0].program->executable->has_own_memory();
  }
  // Whether it would keep data derived from this input between runs.
  [[nodiscard]] bool derives_from(int slot) const {
    return slot < length(derived_from) && derived_from[slot];
  }
  // Those of all stages, one after another, with origins in the whole trace.
  [[nodiscard]] std::vector<ir::Kernel> kernels() const;
  // Roughly the memory that keeping it costs.
  [[nodiscard]] size_t bytes() const;
};
using CompiledRef = std::shared_ptr<const Compiled>;

// The graph that a back end is given. `after` sees it as lowered, with no name, and after each
// pass.
lower::Lowered optimized(const trace::Trace& trace, const std::vector<bool>& varying,
                         lower::Venue venue,
                         llvm::function_ref<void(const ir::Graph&, const char* pass)> after = {});

// For the back end that the settings name. `varying` is as for lower::lower.
std::shared_ptr<Compiled> compile(const trace::Trace& trace, const std::vector<bool>& varying);

// Runs ATen operator by operator.
CompiledRef replayed();
// The same, for a trace that is not worth compiling. It is counted apart.
CompiledRef uncompiled();

cpu::CompileOptions cpu_options();
// For the pieces of this trace.
cpu::CompileOptions cpu_options(const trace::Trace& whole);

// Whatever decides what a trace compiles to, ours and PyTorch's, as one word of a cache key.
int64_t fingerprint();

}  // namespace lazuli::runtime
