#pragma once

#include "ir/executable.h"
#include "ir/graph.h"

namespace lazuli::cpu {

struct CompileOptions {
  int vector_bits = 0;  // 0 for the host's.
  bool winograd = true;
  int threads = 1;
};

std::unique_ptr<ir::Executable> compile(const ir::Graph& graph, const CompileOptions& options);

// The LLVM IR or the assembly of each distinct kernel, headed by the first step that uses it.
std::string listing(const ir::Graph& graph, const CompileOptions& options, bool assembly);

}  // namespace lazuli::cpu
