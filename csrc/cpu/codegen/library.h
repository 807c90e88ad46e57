#pragma once

#include <string>
#include <vector>

#include "ir/scalar.h"

// The C library's functions, for kernels to call on the lanes of a vector.
namespace lazuli::cpu {

// Names `void (T* a, const T* b, int64_t count)`, which leaves its results in `a`.
std::string library_symbol(ir::Op op, ir::DType dtype);

std::vector<std::pair<std::string, void*>> library_functions();

}  // namespace lazuli::cpu
