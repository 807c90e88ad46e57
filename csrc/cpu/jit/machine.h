// From a kernel's description to machine code, through LLVM. All of it is thread-safe.
#pragma once

#include "cpu/select/kernel.h"
#include "plan/plan.h"

namespace lazuli::cpu {

enum class Form : uint8_t { LlvmIr, Assembly, Object };

std::string compile_kernel(const KernelSpec& spec, const Target& target, Form form);

// Lays an object file out flat and resolves its relocations, so that the runtime needs no linker.
plan::Image link(const std::string& object);

}  // namespace lazuli::cpu
