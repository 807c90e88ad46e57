#include "base/text.h"
#include "cpu/plan/program.h"

namespace lazuli::cpu {

std::string describe(const Step& step) {
  std::ostringstream out;
  out << std::array{"loop", "product", "copy", "call", "check"}[step.kind];
  if (step.call) out << " " << step.call->name();
  const Nest& loops = step.product ? step.product->operands : step.nest;
  for (int axis = 0; axis < loops.axes(); ++axis) {
    const bool starts = axis == 0 || loops.tags[axis] != loops.tags[axis - 1];
    const char* letters = step.product ? "bmkn" : "or";
    out << (starts ? str(" ", letters[loops.tags[axis]], "=") : "x") << loops.extents[axis];
  }
  if (step.product && step.product->winograd_tile != 0) out << " winograd";
  std::vector<std::string> names;
  for (const Instr& instr : step.nest.code) {
    if (instr.kind != Instr::Scalar && instr.kind < Instr::Reduce) continue;
    const std::string text = str(instr.kind == Instr::Scalar ? "" : "reduce_", name(instr.op));
    if (!contains(names, text)) names.push_back(text);
  }
  const auto stores = std::ranges::count(step.nest.accesses, true, &Access::written);
  out << " [" << join(names, " ") << "] reads "
      << std::ranges::count_if(step.nest.accesses, &Access::is_memory) - stores << " writes "
      << stores;
  return out.str();
}

}  // namespace lazuli::cpu
