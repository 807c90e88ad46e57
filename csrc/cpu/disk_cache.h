#pragma once

#include <optional>
#include <string>

// Object files kept between processes. It never fails: whatever is wrong with it is a miss.
namespace lazuli::cpu::disk_cache {

// `key` must hold everything that the contents depend on, other than this library's own build.
std::optional<std::string> read(const std::string& key);
void write(const std::string& key, const std::string& contents);
// Removes the entries used longest ago, until the rest fit the `disk_cache_bytes` setting.
void trim();

}  // namespace lazuli::cpu::disk_cache
