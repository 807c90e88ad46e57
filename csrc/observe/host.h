#pragma once

#include <stdexcept>
#include <string>

// What only the interpreter can do. These may take the GIL, so no lock of ours may be held.
namespace lazuli::host {

// "file:line" of the innermost frame outside PyTorch and Lazuli, or null. It stays valid for ever.
inline const std::string* (*source_line)() = []() -> const std::string* { return nullptr; };

inline void (*warn)(const std::string& message) = [](const std::string&) {};

// Throws lazuli.FallbackError in a form that PyTorch's bindings hand on unchanged.
inline void (*refuse_fallback)(const std::string& message) = [](const std::string& message) {
  throw std::runtime_error(message);
};

}  // namespace lazuli::host
