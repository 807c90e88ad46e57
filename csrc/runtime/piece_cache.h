#pragma once

#include "runtime/compile.h"

// The compiled pieces that are part of some compiled trace. It keeps none alive. Thread-safe.
namespace lazuli::runtime::piece_cache {

// One whose assumptions hold for these params, or null.
ProgramRef find(DimsRef key, std::span<const ir::Word> params);
void add(DimsRef key, const ProgramRef& program);
void clear();

}  // namespace lazuli::runtime::piece_cache
