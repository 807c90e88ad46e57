// The meaning of each coding, in plain C++ for the interpreter.
#pragma once

#include "ir/coding.h"

namespace lazuli::ir {

void encode_group(LeftGroup group, const char* floats, char* words);
double dot_of_group(LeftGroup group, const char* left, const char* right);
int64_t dot_of_words(Coding coding, const char* left, const char* right);

}  // namespace lazuli::ir
