// The processor time that Linux's control groups allow, which is how a container's is limited.
#pragma once

#include <optional>
#include <string>

namespace lazuli::package {

// In cores, and none if there is no limit. `root` goes before each path that is read.
std::optional<double> cpu_quota(const std::string& root = "");

}  // namespace lazuli::package
