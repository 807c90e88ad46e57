// The arrays that hold the contents of buffers.
#pragma once

#include "xla/client.h"

namespace lazuli::xla {

ArrayRef upload(ArrayType type, const char* data);

// The residence's array, which is first replaced if it has another type.
ArrayRef array_of(Residence& residence, ArrayType type);

// That of its array, or `otherwise` if it has none.
const ir::Sharding* sharding_of(const Residence& residence,
                                const ir::Sharding* otherwise = nullptr);

}  // namespace lazuli::xla
