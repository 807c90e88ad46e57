#include "cpu/plan/program.h"

namespace lazuli::cpu {

// Every step of every compile is described, so this does without streams.
std::string describe(const Step& step) {
  std::string text = std::array{"loop", "product", "copy", "call", "check"}[step.kind];
  if (step.call) text += " " + step.call->name();
  const Nest& loops = step.product ? step.product->operands : step.nest;
  for (int axis = 0; axis < loops.axes(); ++axis) {
    if (axis == 0 || loops.tags[axis] != loops.tags[axis - 1]) {
      text += {' ', (step.product ? "bmkn" : "or")[loops.tags[axis]], '='};
    } else {
      text += 'x';
    }
    text += std::to_string(loops.extents[axis]);
  }
  if (step.product && step.product->winograd_tile != 0) text += " winograd";
  Small<std::pair<bool, Op>, 16> named;
  for (const Instr& instr : step.nest.code) {
    const std::pair use{instr.kind >= Instr::Reduce, instr.op};
    if ((instr.kind != Instr::Scalar && !use.first) || contains(named, use)) continue;
    text.append(named.empty() ? " [" : " ").append(use.first ? "reduce_" : "") += name(instr.op);
    named.push_back(use);
  }
  if (!named.empty()) text += ']';
  return text;
}

}  // namespace lazuli::cpu
