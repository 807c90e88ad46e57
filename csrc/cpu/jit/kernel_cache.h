// Kernels are shared among executables, and their machine code is freed when the last one goes.
#pragma once

#include "cpu/select/kernel.h"
#include "executor/run.h"

namespace lazuli::cpu {

struct LoadedKernels {
  std::vector<executor::Code> code;
  size_t bytes = 0;
};

// Finds each kernel in memory or on disk, or compiles it.
LoadedKernels load_kernels(const KernelTable& table, const Target& target);

}  // namespace lazuli::cpu
