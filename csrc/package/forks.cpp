#include "package/forks.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "base/memory.h"
#include "observe/metrics.h"

namespace lazuli::package {
namespace {

std::mutex entrance;  // A fork holds it, so that new calls cannot keep it waiting.
std::atomic<int64_t> guards = 0;
int64_t depth = 0;

void before_fork() {
  entrance.lock();
  while (guards > 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

void in_child() {
  ++depth;
  entrance.unlock();
}

// The last handler that is registered runs first. This one has to run before those that take locks
// which a call needs, so it has them registered now.
[[maybe_unused]] const int registered = [] {
  metrics::counters();
  memory::usage();
  return pthread_atfork(before_fork, [] { entrance.unlock(); }, in_child);
}();

}  // namespace

ForkGuard::ForkGuard() {
  const std::scoped_lock lock(entrance);
  ++guards;
}

ForkGuard::~ForkGuard() { --guards; }

int64_t fork_depth() { return depth; }

}  // namespace lazuli::package
