#include "package/forks.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <thread>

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

// The last handler that is registered runs first. That of base/fork.h, which takes locks that a
// call needs, has been registered before any ordinary static.
[[maybe_unused]] const int registered =
    pthread_atfork(before_fork, [] { entrance.unlock(); }, in_child);

}  // namespace

ForkGuard::ForkGuard() {
  const std::scoped_lock lock(entrance);
  ++guards;
}

ForkGuard::~ForkGuard() { --guards; }

int64_t fork_depth() { return depth; }

}  // namespace lazuli::package
