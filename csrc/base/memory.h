#pragma once

#include <cstddef>
#include <memory>

// A pool of host memory. Steps ask for the same sizes again and again, and fresh pages from the
// system cost more to fault in than most kernels take to fill them.
namespace lazuli::memory {

// Aligned to a cache line. Throws OutOfMemory.
void* allocate(size_t bytes);
void release(void* data) noexcept;
// Gives every unused block back to the system.
void trim();

struct Release {
  void operator()(void* data) const { release(data); }
};
using Block = std::unique_ptr<char, Release>;

inline Block block(size_t bytes) { return Block(static_cast<char*>(allocate(bytes))); }

struct Usage {
  size_t in_use = 0;
  size_t pooled = 0;
};
Usage usage();

}  // namespace lazuli::memory
