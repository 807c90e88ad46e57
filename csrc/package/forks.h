// A fork waits for the calls that other threads are in. So its child finds no lock held, no static
// half made, and no state half written.
#pragma once

#include <cstdint>

namespace lazuli::package {

// No fork happens while one exists. A thread may hold only one.
class ForkGuard {
 public:
  ForkGuard();
  ForkGuard(const ForkGuard&) = delete;
  ForkGuard& operator=(const ForkGuard&) = delete;
  ~ForkGuard();
};

// Greater in a child than in its parent. A process id would not do, since a descendant may get it.
int64_t fork_depth();

}  // namespace lazuli::package
