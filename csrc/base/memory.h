#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

// A pool of host memory. Steps ask for the same sizes again and again, and fresh pages from the
// system cost more to fault in than most kernels take to fill them.
namespace lazuli::memory {

// Aligned to a cache line. An unused block of up to `most_bytes` will do. Throws OutOfMemory.
void* allocate(size_t bytes, size_t most_bytes = 0);
void release(void* data) noexcept;
// Gives every unused block back to the system.
void trim();

// For tests: lets `good` more allocations succeed, then fails the `bad` that follow. It returns how
// many have failed so since the last call.
int64_t inject_failures(int64_t good, int64_t bad);

struct Release {
  void operator()(void* data) const { release(data); }
};
using Block = std::unique_ptr<char, Release>;

inline Block block(size_t bytes) { return Block(static_cast<char*>(allocate(bytes))); }
// Where sizes keep changing, few results would find a block of just their size.
inline Block result(size_t bytes) {
  return Block(static_cast<char*>(allocate(bytes, bytes + bytes / 4)));
}
// For the length of one run. A step of a new size then works in the pages of an earlier one.
inline Block workspace(size_t bytes) {
  constexpr size_t kMostTimesLarger = 16;
  return Block(static_cast<char*>(allocate(bytes, kMostTimesLarger * bytes)));
}

// For a large array from malloc that is about to be filled: faulting in its small pages would make
// long graphs dearer to compile, node for node, than short ones.
void prefer_huge_pages(void* data, size_t bytes);

template <class Vector>
void reserve(Vector& items, size_t count) {
  items.reserve(count);
  prefer_huge_pages(items.data(), count * sizeof(*items.data()));
}

struct Usage {
  size_t in_use = 0;
  size_t pooled = 0;
};
Usage usage();

}  // namespace lazuli::memory
