#include "package/quota.h"

#include <algorithm>
#include <fstream>
#include <limits>

#include "base/cgroup.h"

namespace lazuli::package {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

// Version 2 says "max" for no limit, and version 1 says -1.
double quota_in(const std::string& folder, bool is_v2) {
  int64_t quota = 0;
  int64_t period = 0;
  if (is_v2) {
    std::ifstream(folder + "/cpu.max") >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<double>(quota) / static_cast<double>(period)
                                 : kUnlimited;
}

}  // namespace

std::optional<double> cpu_quota(const std::string& root) {
  double least = kUnlimited;
  for (const std::string& folder : cgroup::folders("cpu", root))
    least = std::min({least, quota_in(folder, true), quota_in(folder, false)});
  return least == kUnlimited ? std::nullopt : std::optional(least);
}

}  // namespace lazuli::package
