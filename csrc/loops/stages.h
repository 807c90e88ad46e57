// From a graph to a program, one function a stage.
#pragma once

#include "ir/graph.h"
#include "loops/program.h"
#include "loops/target.h"

namespace lazuli::loops {

// Chooses layouts, and which values are stored. Each statement follows those that it reads from.
Program build(const ir::Graph& graph, const Target& target);

// Joins statements, drops the stores that nothing reads any more, and fills in Statement::after.
void fuse(Program& program, const Target& target);

// Orders the statements, so that as many values as possible can be written over their predecessors.
void schedule(Program& program);

// Fuses a window with what writes its operand and what reads its result, a line at a time.
void buffer_lines(Program& program, const Target& target);

// Loop tiling across statements: puts chains that pass on large arrays into a For over bands.
void cut_into_bands(Program& program, const Target& target);

// Gives every variable a home. No input is overwritten before the last check or call.
void plan_memory(Program& program);

// Puts neighbours that do not meet in memory into a Par.
void share_barriers(Program& program);

inline Program make_program(const ir::Graph& graph, const Target& target, bool is_atomic = true) {
  Program program = build(graph, target);
  program.is_atomic = is_atomic;
  fuse(program, target);
  schedule(program);
  buffer_lines(program, target);
  cut_into_bands(program, target);
  plan_memory(program);
  share_barriers(program);
  return program;
}

// Throws InternalError at the first statement of a finished program that breaks a rule.
void verify(const Program& program);

// One line: the kind, the extents and the operations.
std::string describe(const Statement& statement);
std::string to_text(const Program& program);

}  // namespace lazuli::loops
