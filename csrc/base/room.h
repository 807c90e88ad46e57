#pragma once

#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>

#include "base/cgroup.h"

namespace lazuli::memory {

// For tests: the folder that stands for `/`. Set it while no other thread works.
inline std::string& system_root() {
  static auto* const path = new std::string;
  return *path;
}

// The memory that this process may use: the machine's, or its container's. In bytes.
struct Room {
  int64_t total = 0;
  int64_t available = 0;  // It includes the file cache, which gives way.
  int64_t swap = 0;       // What may be paged out besides.
  bool is_limited = false;

  static Room now() {
    auto machine = fields("/proc/meminfo", system_root());
    Room room{machine["MemTotal:"] << 10, machine["MemAvailable:"] << 10,
              machine["SwapFree:"] << 10};
    if (room.total == 0) room.available = room.total = sysconf(_SC_PHYS_PAGES) * getpagesize();
    const int64_t physical = room.total;
    for (const std::string& group : cgroup::folders("memory", system_root())) {
      const int64_t limit = std::min(number("/memory.max", group, INT64_MAX),
                                     number("/memory.limit_in_bytes", group, INT64_MAX));
      room.swap = std::min(
          {room.swap, number("/memory.swap.max", group, INT64_MAX),
           limit >= physical ? INT64_MAX
                             : number("/memory.memsw.limit_in_bytes", group, INT64_MAX) - limit});
      if (limit >= physical) continue;
      room.is_limited = true;
      room.total = std::min(room.total, limit);
      room.available = std::clamp<int64_t>(limit - used_by(group), 0, room.available);
    }
    room.available = std::min(room.available, room.total);
    return room;
  }

 private:
  static int64_t used_by(const std::string& group) {
    auto parts = fields("/memory.stat", group);
    // In version 1 only the totals include the groups below.
    const auto part = [&](const std::string& name) {
      return std::max(parts[name], parts["total_" + name]);
    };
    return number("/memory.current", group, 0) + number("/memory.usage_in_bytes", group, 0) -
           part("inactive_file") - part("active_file") - part("slab_reclaimable");
  }

  static int64_t number(const char* file, const std::string& folder, int64_t otherwise) {
    int64_t value = 0;
    return std::ifstream(folder + file) >> value ? value : otherwise;
  }

  // Each line starts with a name and a number.
  static std::map<std::string, int64_t> fields(const char* file, const std::string& folder) {
    std::map<std::string, int64_t> values;
    std::ifstream lines(folder + file);
    for (std::string name, rest; lines >> name && std::getline(lines, rest);)
      values[name] = std::strtoll(rest.c_str(), nullptr, 10);
    return values;
  }
};

}  // namespace lazuli::memory
