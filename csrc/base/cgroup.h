// Linux's control groups, which are how a container's memory and processor time are limited.
#pragma once

#include <cstdlib>
#include <fstream>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

namespace lazuli::cgroup {
namespace detail {

inline bool lists(const std::string& names, const std::string& name) {
  return ("," + names + ",").find("," + name + ",") != std::string::npos;
}

// In the table of mounts, a space or a backslash is a backslash and three octal digits.
inline std::string unescaped(std::string path) {
  for (size_t at = 0; (at = path.find('\\', at)) != std::string::npos; ++at) {
    const int64_t code = std::strtol(path.substr(at + 1, 3).c_str(), nullptr, 8);
    path.replace(at, 4, 1, static_cast<char>(code));
  }
  return path;
}

// From lines such as "0::/pod/box" for version 2, whose controller is empty, and
// "4:cpu,cpuacct:/pod/box" for version 1.
inline std::optional<std::string> own_group(const std::string& root,
                                            const std::string& controller) {
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(file, number, ':') &&
                                              std::getline(file, controllers, ':') &&
                                              std::getline(file, path);) {
    if (lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

}  // namespace detail

// The folders of this process's groups and of those above them, in both versions, as far as they
// are mounted: each may set a limit. `root` goes before each path.
inline std::vector<std::string> folders(const std::string& controller, const std::string& root) {
  // A container's own group is usually here, whatever the table of mounts says.
  std::vector<std::string> found{root + "/sys/fs/cgroup"};
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string mount; std::getline(mounts, mount);) {
    if (mount.find(" - cgroup") == std::string::npos) continue;
    std::string skipped, top, folder, type, options;
    std::istringstream(mount) >> skipped >> skipped >> skipped >> top >> folder;
    std::istringstream(mount.substr(mount.find(" - "))) >> skipped >> type >> skipped >> options;
    const bool is_v2 = type == "cgroup2";
    if (!is_v2 && !detail::lists(options, controller)) continue;
    top = top == "/" ? "" : detail::unescaped(top);
    const std::optional<std::string> group = detail::own_group(root, is_v2 ? "" : controller);
    if (!group || !(*group + "/").starts_with(top + "/")) continue;
    for (std::string path = group->substr(top.size());; path.resize(path.rfind('/'))) {
      found.push_back(root + detail::unescaped(folder).append(path));
      if (path.empty()) break;
    }
  }
  return found;
}

}  // namespace lazuli::cgroup
