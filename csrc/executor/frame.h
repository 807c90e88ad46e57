// What one thread knows of a run, and what the drivers of the leaves share.
#pragma once

#include <bit>
#include <cstring>

#include "executor/run.h"

namespace lazuli::executor {

using plan::Range;

// Kernels take addresses and counters alike as numbers.
inline char* as_pointer(int64_t address) { return std::bit_cast<char*>(address); }
inline int64_t as_number(const void* pointer) { return std::bit_cast<int64_t>(pointer); }

// Processors fetch lines in pairs, so threads' frames stay two apart.
struct alignas(2 * plan::kLine) Frame {
  std::span<const Code> kernels;
  std::span<char* const> inputs, outputs;
  std::span<const int64_t> params;
  std::span<char* const> weights;  // Null where one has not been packed.
  char* arena = nullptr;
  char* spare = nullptr;

  // The rest is the thread's own.
  int64_t* counters = nullptr;
  int depth = 0;  // The Fors that it is in.
  char* scratch = nullptr;
  char* free = nullptr;  // The scratch memory that no Alloc has taken, and a leaf may use.
  int64_t barriers = 0;  // Before the tasks that it last took.
  // Which group of which GEMM the free memory holds, so that the next task can use it again.
  std::pair<const plan::Gemm*, int64_t> held{};
  std::pair<const plan::Node*, int64_t> last_task{};  // Since the last barrier.

  [[nodiscard]] int64_t number(const plan::Place& place) const {
    int64_t sum = place.offset;
    for (const auto [counter, bytes] : place.moves)
      sum += (counter < 0 ? counters[~counter] : params[counter]) * bytes;
    return place.period > 0 ? sum % place.period : sum;
  }

  [[nodiscard]] int64_t resolve(const plan::Place& place) const {
    const int64_t offset = number(place);
    switch (place.base) {
      case plan::Place::Arena: return offset + as_number(arena);
      case plan::Place::Input: return offset + as_number(inputs[place.index]);
      case plan::Place::Output: return offset + as_number(outputs[place.index]);
      case plan::Place::Params: return offset + as_number(params.data());
      case plan::Place::Scratch: return offset + as_number(scratch);
      case plan::Place::Packed:
        if (weights[place.index] != nullptr) return as_number(weights[place.index]);
        [[fallthrough]];
      case plan::Place::Spare: return offset + as_number(spare);
      default: return offset;
    }
  }
  [[nodiscard]] char* pointer(const plan::Place& place) const { return as_pointer(resolve(place)); }

  [[nodiscard]] Range resolve(const plan::Span& span) const {
    return {std::max<int64_t>(number(span.begin), 0), std::min(number(span.end), span.size)};
  }

  template <class Function>
  [[nodiscard]] Function kernel(int which) const {
    return reinterpret_cast<Function>(kernels[which].get());
  }
};

// One for each place of a nest. They live on the stack, since a run may not allocate once it has
// started, and only the part in use is ever touched.
class Addresses {
 public:
  Addresses(std::span<const plan::Place> places, const Frame& frame) : count_(length(places)) {
    for (int i = 0; i < count_; ++i) at_[i] = frame.resolve(places[i]);
  }
  Addresses(const plan::Nest& nest, const Frame& frame) : Addresses(nest.places, frame) {}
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

// `rows` counts through all the nest's axes but the columns. `numbers` may replace its own.
void run_nest(const plan::Nest& nest, const Frame& frame, const Addresses& addresses, Range rows,
              Range columns, char* scratch, const int64_t* numbers = nullptr);

// Fetches what run_nest will need of a nest's streamed places, as consecutive rows go by.
class Streams {
 public:
  void fetch(const plan::Nest& nest, const Addresses& addresses, Range rows, Range columns) {
    for (int64_t row = rows.begin; row < rows.end && !nest.streamed.empty(); ++row) {
      if (even_rows_-- == 0) find(nest, addresses, row, columns);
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
  void find(const plan::Nest& nest, const Addresses& addresses, int64_t row, Range columns);

  // More than this would ask for more lines at once than a core can wait for.
  std::array<Stream, 6> streams_;
  int count_ = 0;
  int64_t even_rows_ = 0;  // That follow the last one without a jump.
};

void run_task(const plan::Loop& loop, Frame& frame, int64_t task);
void run_task(const plan::Gemm& gemm, Frame& frame, int64_t task);
// Packs one panel of one batch.
void pack(const plan::Packing& packing, const Frame& frame, int64_t batch, int64_t panel, char* to,
          char* scratch);

}  // namespace lazuli::executor
