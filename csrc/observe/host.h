#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <stdexcept>

#include "observe/source.h"

// What only the interpreter can do. These may take the GIL, so no lock of ours may be held.
namespace lazuli::host {

// The innermost frame outside PyTorch and Lazuli, or null. Its phase takes the whole stack to find.
inline const Source* (*source)(bool with_phase) = [](bool) -> const Source* { return nullptr; };

inline void (*warn)(const std::string& message) = [](const std::string&) {};

// Throws lazuli.FallbackError in a form that PyTorch's bindings hand on unchanged.
inline void (*refuse_fallback)(const std::string& message) = [](const std::string& message) {
  throw std::runtime_error(message);
};

// Lets go of the GIL meanwhile, if this thread holds it.
using Work = llvm::function_ref<void()>;
inline void (*without_gil)(Work work) = [](Work work) { work(); };

}  // namespace lazuli::host
