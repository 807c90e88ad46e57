#pragma once

#include <memory>
#include <string>

#include "cpu/kernel.h"
#include "cpu/target.h"

namespace lazuli::cpu {

enum class Code : uint8_t { LlvmIr, Assembly, Object };

// Thread-safe.
std::string compile_kernel(const KernelSpec& spec, const Target& target, Code form);

// Machine code in this process, freed with its last reference.
std::shared_ptr<void> load_object(const std::string& object);

}  // namespace lazuli::cpu
