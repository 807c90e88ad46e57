// Runs parts of a plan::Loop.
#pragma once

#include <array>
#include <cstring>

#include "rt/frame.h"

namespace lazuli::rt {

using Range = plan::Cut::Range;

// One for each place of a loop. They live on the stack, since a run may not allocate once it has
// started, and only the part in use is ever touched.
class Addresses {
 public:
  Addresses(std::span<const plan::Place> places, const Frame& frame) : count_(length(places)) {
    for (int i = 0; i < count_; ++i) at_[i] = frame.resolve(places[i]);
  }
  Addresses(const plan::Loop& loop, const Frame& frame) : Addresses(loop.places, frame) {}
  Addresses(const Addresses& other) : count_(other.count_) {
    std::memcpy(at_, other.at_, count_ * sizeof(int64_t));
  }
  Addresses& operator=(const Addresses&) = delete;
  ~Addresses() = default;

  int64_t& operator[](int i) { return at_[i]; }
  int64_t operator[](int i) const { return at_[i]; }
  [[nodiscard]] const int64_t* data() const { return at_; }
  [[nodiscard]] int size() const { return count_; }

  // Moves each address `steps` times its stride.
  void advance(const int64_t* strides, int64_t steps) {
    for (int i = 0; steps != 0 && i < count_; ++i) at_[i] += steps * strides[i];
  }

 private:
  int count_;
  int64_t at_[plan::kMaxPlaces];
};

// Into the second-level cache.
inline void prefetch(const char* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += plan::kLine) __builtin_prefetch(data + at, 0, 2);
}

// `rows` counts through all the loop's axes but the columns.
void run_loop(const plan::Loop& loop, const Frame& frame, const Addresses& addresses, Range rows,
              Range columns, char* scratch);

// Fetches what run_loop will need of a loop's streamed places, as consecutive rows go by.
class Streams {
 public:
  void fetch(const plan::Loop& loop, const Addresses& addresses, Range rows, Range columns) {
    for (int64_t row = rows.begin; row < rows.end && !loop.streamed.empty(); ++row) {
      if (even_rows_-- == 0) find(loop, addresses, row, columns);
      for (Stream& stream : std::span(streams_).first(count_)) {
        prefetch(stream.next, stream.bytes);
        stream.next += stream.stride;
      }
    }
  }

 private:
  struct Stream {
    const char* next;
    int64_t stride, bytes;
  };
  void find(const plan::Loop& loop, const Addresses& addresses, int64_t row, Range columns);

  // More than this would ask for more lines at once than a core can wait for.
  std::array<Stream, 6> streams_;
  int count_ = 0;
  int64_t even_rows_ = 0;  // That follow the last one without a jump.
};

}  // namespace lazuli::rt
