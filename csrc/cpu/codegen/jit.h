#pragma once

#include <memory>
#include <string>

#include "cpu/kernel.h"
#include "cpu/target.h"

namespace lazuli::cpu {

// An object file that defines the kernel. Thread-safe.
std::string compile_object(const KernelSpec& spec, const Target& target);

// Machine code in this process, freed with its last reference.
std::shared_ptr<void> load_object(const std::string& object);

}  // namespace lazuli::cpu
