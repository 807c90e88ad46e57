#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include "ir/graph.h"

// Each pass keeps every output bit for bit, NaN and the sign of zero included. Those for attention
// may round differently.
namespace lazuli::passes {

// What a back end wants of attention.
struct AttentionSupport {
  bool has_flash = false;          // A flash-attention kernel, which never stores the scores.
  bool has_bf16_products = false;  // They are then faster than that kernel's, which are of fp32.
  // The scores of a tile that is spelled out. By default they stay in the second-level caches.
  int64_t tile_scores = 1 << 18;

  // An accelerator wants few large kernels, and tiles only bound its memory.
  static AttentionSupport off_host() { return {.tile_scores = 1 << 27}; }
  [[nodiscard]] bool suits_few_queries(const ir::Graph& graph, const ir::Node& attention) const;
  [[nodiscard]] bool suits_flash(int64_t queries, int64_t keys) const;
  [[nodiscard]] bool suits_flash(const ir::Node& query, const ir::Node& value) const;
};

// Writes attention that suits neither the flash kernel nor that for few queries in other
// primitives, a tile of queries at a time, and so each softmax that cannot be part of any that
// does. This is what defines both.
void spell_out_attention(ir::Graph& graph, const AttentionSupport& support);

// Finds a matmul, a softmax and a matmul, with their gradients, and makes them attention. It spells
// out every other softmax.
void recognize_attention(ir::Graph& graph, const AttentionSupport& support);

// Gives attention with a shared mask the range of keys that each query may see.
void bound_attention(ir::Graph& graph);

// Turns scalar functions of constants into constants, and views of a constant into one broadcast.
void fold_constants(ir::Graph& graph);

// Removes operations that change nothing.
void simplify(ir::Graph& graph);

// Where zeros with a small box set are added to a sum, updates only that box of the sum.
void add_patches_in_place(ir::Graph& graph);

// Makes equal nodes one, so that the planner sees all the users of a value. A large value that is
// computed again long after its last use stays so: that is how `checkpoint` saves memory.
void merge_common_subexpressions(ir::Graph& graph);

// Drops the checks that cannot fail, as that of an argmax as an index.
void drop_proven_checks(ir::Graph& graph);

// Has a product of 16-bit floats give those itself, with its bias added, where nothing else reads
// its sums. That is how cuBLAS and cuDNN are called. The graph is then only fit to become
// StableHLO.
void narrow_products(ir::Graph& graph);

// Removes what no output, check or effect needs. The other passes leave such nodes behind.
void remove_dead_code(ir::Graph& graph);

// Verifies the graph and runs all passes in order. `after` is told the name of each that has run.
void optimize(ir::Graph& graph, const AttentionSupport& support = {},
              llvm::function_ref<void(const char* pass)> after = {});

}  // namespace lazuli::passes
