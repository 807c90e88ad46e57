// What every back end makes of a graph, and how that is run.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <span>
#include <string>

#include "base/derived.h"
#include "base/dims.h"
#include "base/residence.h"
#include "ir/scalar.h"

namespace lazuli::ir {

struct InputBuffer {
  char* data = nullptr;
  Derived* derived = nullptr;      // Null if writes to the memory cannot be seen.
  int64_t offset = 0;              // Of `data`, in the memory that `derived` belongs to.
  Residence* residence = nullptr;  // If it is given, `data` is only good after a fetch.
  const Owner* owner = nullptr;    // Of the residence.

  // Leaves the contents in host memory alone, and returns that.
  [[nodiscard]] char* reclaim() const {
    if (residence == nullptr) return data;
    char* host = residence->fetch();
    if (residence->remote && derived != nullptr) derived->withdraw();
    residence->forget_remote();
    return host;
  }
};

struct Invocation {
  std::span<const InputBuffer> inputs;
  std::span<char* const> outputs;  // For an output that replaces an input, that input's memory.
  std::span<const Word> params;
  int threads = 1;
  // With memory of its own, an executable leaves each output there, unless this is null for it.
  std::span<Residence* const> output_residences = {};
  // If given, it is called on the calling thread to run each kernel.
  llvm::function_ref<void(int kernel, llvm::function_ref<void()> run)> around_kernel = {};
  char* workspace = nullptr;  // Of `workspace_bytes`. If it is null, the run takes its own.
};

// A part of an executable that can be timed.
struct Kernel {
  std::string name;
  Small<int32_t> origins;  // The trace operators whose work it does.
  double flops = 0;
  double bytes = 0;  // Of its operands and results.
};

// An exchange between devices.
struct Collective {
  std::string kind;
  int64_t bytes;   // Of its results, on one device.
  int32_t origin;  // The trace operator that needs it, or -1.
};

// A graph that a back end has made ready to run. Any number of threads may run it at once.
class Executable {
 public:
  virtual ~Executable() = default;
  // Returns false if a check or an extern call failed; no input has been overwritten then.
  [[nodiscard]] virtual bool run(const Invocation& invocation) const = 0;
  // If so, it runs under `host::storage_mutex`. If not, its inputs have to be on the host.
  [[nodiscard]] virtual bool has_own_memory() const { return false; }
  // Whether, without such memory, it sees to this input's residence itself.
  [[nodiscard]] virtual bool may_take_over(int /*input*/) const { return false; }
  // Whether it would keep data derived from this input between runs.
  [[nodiscard]] virtual bool derives_from(int /*input*/) const { return false; }
  [[nodiscard]] virtual std::span<const Kernel> kernels() const { return {}; }
  // It may take the GIL.
  [[nodiscard]] virtual std::vector<Collective> collectives() const { return {}; }
  // The memory that a run works in, on no more threads than it was compiled for.
  [[nodiscard]] virtual int64_t workspace_bytes() const { return 0; }
  // Roughly the memory that keeping it costs.
  [[nodiscard]] virtual size_t bytes() const = 0;
};

}  // namespace lazuli::ir
