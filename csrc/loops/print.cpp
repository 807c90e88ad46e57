// Programs as text, for people and for comparing two builds.
#include <utility>

#include "base/text.h"
#include "loops/stages.h"

namespace lazuli::loops {
namespace {

// As in "m=196 k=3x3x16 n=32". Every statement of every compile has this, so it avoids streams.
void append_extents(const Nest& nest, std::string& text) {
  for (int axis = 0; axis < nest.axes(); ++axis) {
    if (axis == 0 || nest.roles[axis] != nest.roles[axis - 1]) {
      text += {' ', "forbmkn"[nest.roles[axis].kind], '='};
    } else {
      text += 'x';
    }
    text += std::to_string(nest.extents[axis]);
  }
}

std::string variable_text(int variable) {
  if (variable >= 0) return str("v", variable);
  return std::array{"counter", "params", "sums", "panel", "scratch"}[kCounter - variable];
}

// As in "v3[16 + 784,1]": the offset, then the stride along each axis.
std::string access_text(const Access& access) {
  std::string text = variable_text(access.variable) + "[";
  if (access.offset != 0) text += str(access.offset, " + ");
  for (const auto& [param, stride] : access.moves)
    text += str(stride, param == kBand ? " band" : str(" p", param), " + ");
  return text + join(access.strides) + "]";
}

std::string instr_text(const Nest& nest, int i) {
  const Instr& instr = nest.code[i];
  std::string operands;
  for (const int operand : instr.operands) operands += operand < 0 ? "" : str(" %", operand);
  const std::string place = instr.access < 0 ? "" : access_text(nest.accesses[instr.access]);
  const auto value = [&](const auto&... parts) {
    return str("%", i, " = ", parts..., operands, " : ", name(instr.dtype));
  };
  switch (instr.kind) {
    case Instr::Scalar: return value(name(instr.op));
    case Instr::Constant:
    case Instr::Literal:
      return is_float(instr.dtype) ? value(ir::to_double(instr.word)) : value(instr.word);
    case Instr::Index:
    case Instr::Load: return value(place);
    case Instr::Store:
      return str(place, " ", instr.op == ir::kReplace ? "" : name(instr.op), "=", operands);
    default: return value(instr.kind == Instr::Reduce ? "reduce_" : "scan_", name(instr.op));
  }
}

std::string steps_text(const Region& region) {
  std::string text;
  for (const Region::Step& step : region.steps) {
    text += str("  ", std::array{"first", "each", "on the diagonal", "last"}[step.when], ":");
    append_extents(step.nest, text);
    text += "\n";
    if (!step.factors.empty())
      text += str("    sums = ", access_text(step.factors[0]), " * ", access_text(step.factors[1]),
                  "\n");
    for (int i = 0; i < length(step.nest.code); ++i)
      text += "    " + instr_text(step.nest, i) + "\n";
  }
  return text;
}

std::string body_text(const Statement& statement) {
  if (statement.region) return steps_text(*statement.region);
  std::string text;
  if (statement.product) {
    const auto& operands = statement.product->operands.accesses;
    text += str("    sums = ", access_text(operands[0]), " * ", access_text(operands[1]), "\n");
  }
  for (int i = 0; statement.has_code() && i < length(statement.nest.code); ++i) {
    text += "    " + instr_text(statement.nest, i) + "\n";
  }
  for (const Access& access : statement.nest.accesses) {
    if (statement.has_code()) break;
    text +=
        str("    ", access.written ? "writes " : "reads ", variable_text(access.variable), "\n");
  }
  return text;
}

}  // namespace

std::string describe(const Statement& statement) {
  if (const Region* region = statement.region.get()) {
    Dims batches = region->batches;
    batches[region->dealing] = 1;
    return str(region->name, " b=", product(batches), " m=", region->rows, " n=", region->columns,
               region->triangular ? " causal" : "");
  }
  std::string text = std::array{"loop", "product", "copy", "call", "check"}[statement.kind];
  append_extents(statement.product ? statement.product->operands : statement.nest, text);
  if (statement.product && statement.product->winograd_tile != 0) text += " winograd";
  Small<std::pair<bool, Op>, 16> named;
  for (const Instr& instr : statement.nest.code) {
    const std::pair use{instr.kind >= Instr::Reduce, instr.op};
    if ((instr.kind != Instr::Scalar && !use.first) || contains(named, use)) continue;
    text.append(named.empty() ? " [" : " ").append(use.first ? "reduce_" : "") += name(instr.op);
    named.push_back(use);
  }
  if (!named.empty()) text += ']';
  return text;
}

std::string to_text(const Program& program) {
  std::string text;
  std::vector<bool> shown(program.variables.size());
  auto bands = program.bands.begin();
  for (const Statement& statement : program.statements) {
    if (bands != program.bands.end() && bands->begin == &statement - program.statements.data()) {
      text +=
          str("the next ", bands->end - bands->begin, " statements, in ", bands->count, " bands\n");
      ++bands;
    }
    statement.for_each_use([&](int number, bool /*written*/) {
      if (shown[number]) return;
      shown[number] = true;
      const Variable& variable = program.variables[number];
      const char* home = std::array{"nowhere ", "arena+", "input ", "output "}[variable.home];
      text += str("v", number, ": ", variable.bytes, " bytes, ", home, variable.position, "\n");
    });
    text += describe(statement);
    if (const Guard& guard = statement.guard; guard.variable >= 0) {
      text += str(guard.if_any ? ", if any of v" : ", if none of v", guard.variable);
    }
    text += "\n" + body_text(statement);
  }
  return text;
}

}  // namespace lazuli::loops
