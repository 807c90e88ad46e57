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
  for (const auto& [counter, stride] : access.moves)
    text += plan::moves_text({.moves = {{counter, stride}}}) + " + ";
  return text + join(access.strides) + (access.period > 0 ? str(" mod ", access.period, "]") : "]");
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

void print(const Program& program, std::vector<bool>& shown, std::string& text, const Seq& body,
           const std::string& indent, int depth) {
  const auto line = [&](const auto&... parts) { text += str(indent, parts..., "\n"); };
  for (const Statement& statement : body) {
    statement.for_each_use(
        [&](int number, bool /*written*/) {
          if (shown[number]) return;
          shown[number] = true;
          const Variable& variable = program.variables[number];
          const char* home =
              std::array{"nowhere ", "arena+", "input ", "output "}[variable.home % Variable::Part];
          line("v", number, ": ", variable.bytes, " bytes, ",
               variable.home == Variable::Part
                   ? "at " + access_text(program.parts[variable.position])
                   : str(home, variable.position));
        },
        statement.is_launch());
    const auto& accesses = statement.nest.accesses;
    switch (statement.kind) {
      case Statement::For:
        line(to_text(statement.scope->turns, depth), statement.scope->name.empty() ? "" : ": ",
             statement.scope->name);
        break;
      case Statement::If: line("if none of v", accesses[0].variable); break;
      case Statement::Alloc: line("alloc ", statement.scope->bytes, " bytes"); break;
      default: line(describe(statement));
    }
    if (statement.gemm) {
      const auto& operands = statement.gemm->operands.accesses;
      line("    sums = ", access_text(operands[0]), " * ", access_text(operands[1]));
    }
    for (int i = 0; statement.has_code() && i < length(statement.nest.code); ++i)
      line("    ", instr_text(statement.nest, i));
    for (int i = 0;
         statement.kind < Statement::Par && !statement.has_code() && i < length(accesses); ++i)
      line("    ", accesses[i].written ? "writes " : "reads ", variable_text(accesses[i].variable));
    print(program, shown, text, statement.body, indent + "  ",
          depth + (statement.kind == Statement::For ? 1 : 0));
    if (!statement.otherwise.empty()) line("else");
    print(program, shown, text, statement.otherwise, indent + "  ", depth);
  }
}

}  // namespace

std::string describe(const Statement& statement) {
  if (statement.kind == Statement::For) return statement.scope->name;
  std::string text = std::array{"loop",  "gemm", "attention", "encode", "copy", "call",
                                "check", "par",  "for",       "if",     "alloc"}[statement.kind];
  append_extents(statement.gemm ? statement.gemm->operands : statement.nest, text);
  if (statement.attention) text += str(" n=", statement.attention->keys);
  if (statement.gemm && statement.gemm->winograd_tile != 0) text += " winograd";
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
  print(program, shown, text, program.body, "", 0);
  return text;
}

}  // namespace lazuli::loops
