#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <vector>

namespace lazuli::settings {

// One row of the settings table: `lazuli.config.<name>` and `LAZULI_<NAME>`.
class Setting {
 public:
  enum class Kind : uint8_t { Flag, Count, Choice, Path };

  Setting(const char* name, Kind kind, const std::string& initial, const char* help,
          std::vector<std::string> choices = {});

  // Throws std::invalid_argument, listing the valid values.
  void set(const std::string& text);
  [[nodiscard]] std::string text() const;
  // A flag as 0 or 1, a count, the position of a choice, or whether a path is given.
  [[nodiscard]] int64_t number() const { return number_.load(std::memory_order_relaxed); }
  explicit operator bool() const { return number() != 0; }

  const std::string name;
  const Kind kind;
  const std::string help;

 private:
  std::vector<std::string> choices_;
  std::string text_;
  std::atomic<int64_t> number_ = 0;
};

enum Backend : uint8_t { kCpu, kAten, kInterpreter, kXla };
enum Draws : uint8_t { kAutoDraws, kEagerDraws, kCounterDraws };
enum Dropout : uint8_t { kEagerMasks, kCounterMasks };

extern Setting backend;
extern Setting strict;
extern Setting cache_size;
extern Setting cache_bytes;
extern Setting cache_dir;
extern Setting disk_cache_bytes;
extern Setting cache_read_only;
extern Setting max_pending_ops;
extern Setting max_pending_bytes;
extern Setting vector_bits;
extern Setting winograd;
extern Setting dropout;
extern Setting draws;
extern Setting debug;
extern Setting time_operators;
extern Setting dump_file;

const std::vector<Setting*>& all();

// The settings that decide what a trace compiles to, as one word of a cache key.
int64_t fingerprint();

}  // namespace lazuli::settings
