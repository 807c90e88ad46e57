#include "package/quota.h"

#include <fstream>
#include <limits>
#include <sstream>

namespace lazuli::package {
namespace {

constexpr double kUnlimited = std::numeric_limits<double>::infinity();

bool lists_cpu(const std::string& names) { return ("," + names + ",").find(",cpu,") != names.npos; }

// In the table of mounts, a space or a backslash is a backslash and three octal digits.
std::string unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != path.npos; ++at) {
    const int64_t code = std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8);
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

// From lines such as "0::/pod/box" for version 2, and "4:cpu,cpuacct:/pod/box" for version 1.
std::optional<std::string> own_group(const std::string& root, bool is_v2) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(file, number, ':') &&
                                              std::getline(file, controllers, ':') &&
                                              std::getline(file, path);) {
    if (is_v2 ? controllers.empty() : lists_cpu(controllers)) return path;
  }
  return std::nullopt;
}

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

// The least of the process's group and those above it, as far as this mount shows them.
double quota_under(const std::string& mount, const std::string& root) {
  std::string skipped, top, folder, type, options;
  std::istringstream fields(mount);
  fields >> skipped >> skipped >> skipped >> top >> folder;
  while (fields >> skipped && skipped != "-") {
  }
  fields >> type >> skipped >> options;
  const bool is_v2 = type == "cgroup2";
  if (!is_v2 && (type != "cgroup" || !lists_cpu(options))) return kUnlimited;
  top = top == "/" ? "" : unescaped(top);
  const std::optional<std::string> group = own_group(root, is_v2);
  if (!group || !(*group + "/").starts_with(top + "/")) return kUnlimited;

  double least = kUnlimited;
  for (std::string path = group->substr(top.size());; path.resize(path.rfind('/'))) {
    least = std::min(least, quota_in(root + unescaped(folder).append(path), is_v2));
    if (path.empty()) return least;
  }
}

}  // namespace

std::optional<double> cpu_quota(const std::string& root) {
  double least = kUnlimited;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string mount; std::getline(mounts, mount);)
    least = std::min(least, quota_under(mount, root));
  return least == kUnlimited ? std::nullopt : std::optional(least);
}

}  // namespace lazuli::package
