#pragma once

#include "cpu/exec/frame.h"

namespace lazuli::cpu {

constexpr int64_t kLine = 64;

inline void prefetch(const char* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kLine) __builtin_prefetch(data + at, 0, 2);
}

// A nest bound to its kernel. The kernel loops over rows, columns and reduced axes; this class
// loops over any axes outside those, and transposes blocks of the operands that lie the other way.
class Loop {
 public:
  using Addresses = Small<int64_t, 32>;
  struct Range {
    int64_t begin, end;
  };

  // The nest's outer axes come first and end with the rows and the columns; `outer` counts them.
  Loop(Nest nest, int outer, int vector_axis, const Program& program, KernelSet& kernels);

  [[nodiscard]] Addresses resolve(const Frame& frame) const;
  // `rows` counts through all the outer axes but the columns.
  void run(const KernelSet& kernels, const Addresses& addresses, Range rows, Range columns,
           char* scratch) const;

  // Starts fetching what `run` will need of the arrays that are too large to be in cache.
  void prefetch(const Addresses& addresses, Range rows, Range columns) const;

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t columns() const { return extents_.back(); }
  [[nodiscard]] bool transposes() const { return !staged_.empty(); }
  [[nodiscard]] int64_t scratch_bytes() const { return length(staged_) * kBlock * kBlock * 8; }
  // The positions in Addresses that belong to a buffer.
  [[nodiscard]] Small<int> accesses_of(int buffer) const;
  // Words that differ unless two loops do the same to the same addresses.
  void append_identity(const KernelSet& kernels, Words& words) const;

 private:
  static constexpr int64_t kBlock = 64;
  struct Staged {
    int access;
    int kernel;
    bool written;
    int64_t element_bytes;
  };

  [[nodiscard]] const int64_t* strides(int axis) const { return &strides_[axis * places_.size()]; }
  void run_staged(const KernelSet& kernels, const Addresses& first, int64_t rows, int64_t columns,
                  char* scratch) const;

  int kernel_;
  Dims extents_;
  int64_t rows_;
  int64_t rows_per_call_ = INT64_MAX;
  std::vector<Place> places_;
  Small<int, 8> buffers_;
  std::vector<int64_t> strides_;  // In bytes, by outer axis and then by access.
  Small<int64_t, 8> numbers_;
  Small<Staged, 0> staged_;
  Small<int> streamed_;
};

// Orders the axes of a Loop step, or of a product's packing, for the kernel. `column` is the outer
// axis to make the columns, or -1 to choose one. Returns the number of outer axes.
int arrange_axes(Nest& nest, int column, const Target& target);

}  // namespace lazuli::cpu
