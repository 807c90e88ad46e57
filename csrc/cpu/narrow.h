// Most fp32 checkpoints of language models were trained in 16 bits, and lose nothing in those.
#pragma once

#include <memory>
#include <span>

#include "ir/dtype.h"

namespace lazuli::cpu {

// The same values as BF16 or F16. Null if any is not exactly one of those.
std::shared_ptr<char> narrowed(std::span<const float> values, ir::DType dtype);

}  // namespace lazuli::cpu
