// The CPU back end, from a graph to something that runs.
#pragma once

#include <llvm/ADT/FunctionExtras.h>

#include <atomic>

#include "ir/executable.h"
#include "ir/graph.h"

namespace lazuli::cpu {

struct CompileOptions {
  int vector_bits = 0;  // 0 for the host's.
  bool winograd = true;
  int threads = 1;
  bool streams_inputs = false;  // The graph is a piece of a step whose inputs outgrow the caches.
};

// Tests set this, if not 0, as the second-level cache's size: small programs are then planned as
// large ones.
inline std::atomic<int64_t> assumed_cache_bytes = 0;

bool outgrows_caches(int64_t bytes);
bool has_bf16_products(const CompileOptions& options);

// Plans on the calling thread. The function that it returns gets the kernels, on all threads, and
// needs the graph to be still there.
using Plan = llvm::unique_function<std::unique_ptr<ir::Executable>()>;
Plan plan_for(const ir::Graph& graph, const CompileOptions& options);

inline std::unique_ptr<ir::Executable> compile(const ir::Graph& graph,
                                               const CompileOptions& options) {
  return plan_for(graph, options)();
}

// `form` is "loops" or "plan"; or "llvm" or "assembly", for each distinct kernel under the name of
// the first launch that uses it. With `example`, the first two are for the same processor on every
// host, as the manual shows them: AVX2, two threads, and 512 KiB of second-level cache for each.
std::string listing(const ir::Graph& graph, const CompileOptions& options, const std::string& form,
                    bool example = false);

}  // namespace lazuli::cpu
