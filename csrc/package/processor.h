// What the machine that runs a package can do.
#pragma once

#include <string>

#include "package/format.h"

namespace lazuli::package {

#ifdef __aarch64__
constexpr std::string_view kArchitecture = "aarch64";
#else
constexpr std::string_view kArchitecture = "x86_64";
#endif

// By LLVM's name. False for one that this release does not know.
bool has_feature(std::string_view feature);

// What keeps a variant from running here, such as "avx512f, avx512bw"; empty if nothing does.
std::string lacking_for(const Variant& variant);

// The cores that this process may use, or as many as its quota can keep busy.
int usable_cores();

}  // namespace lazuli::package
