// The order of the passes.
#include "ir/repeat.h"
#include "passes/passes.h"

namespace lazuli::passes {

void optimize(ir::Graph& graph, const AttentionSupport& support,
              llvm::function_ref<void(const char* pass)> after) {
  const auto run = [&](const char* name, const auto& pass, const auto&... options) {
    pass(graph, options...);
    if (after) after(name);
  };
  ir::verify(graph);
  for (std::shared_ptr<const ir::ExternCall>& call : graph.externs) {
    const auto* repeat = dynamic_cast<const ir::Repeat*>(call.get());
    if (repeat == nullptr) continue;
    const auto optimized = std::make_shared<ir::Repeat>(*repeat);
    optimize(optimized->step, support);
    call = optimized;
  }
  run("spell_out_attention", spell_out_attention, support);
  run("fold_constants", fold_constants);
  run("simplify", simplify);
  run("drop_proven_checks", drop_proven_checks);
  run("add_patches_in_place", add_patches_in_place);
  run("merge_common_subexpressions", merge_common_subexpressions);
  run("remove_dead_code", remove_dead_code);
  if (!support.has_flash) return;
  run("recognize_attention", recognize_attention, support);
  run("bound_attention", bound_attention);
}

}  // namespace lazuli::passes
