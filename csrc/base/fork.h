#pragma once

#include <pthread.h>

#include <mutex>
#include <utility>

namespace lazuli {

// A lock that is free in a forked child, with what it guards whole: a fork takes all of them first.
// Define it at namespace scope. Its holder may wait for nothing but another one.
class ForkSafeMutex : public std::mutex {
 public:
  ForkSafeMutex() noexcept : next_(std::exchange(first, this)) {
    if (next_ == nullptr) pthread_atfork(&lock_all, &unlock_all, &unlock_all);
  }

 private:
  // It holds none while it waits, so they need no order.
  static void lock_all() {
    for (ForkSafeMutex* mutex = first; mutex != nullptr;) {
      if (mutex->try_lock()) {
        mutex = mutex->next_;
        continue;
      }
      unlock_before(mutex);
      const std::scoped_lock waited(*std::exchange(mutex, first));
    }
  }
  static void unlock_before(const ForkSafeMutex* end) {
    for (ForkSafeMutex* mutex = first; mutex != end; mutex = mutex->next_) mutex->unlock();
  }
  static void unlock_all() { unlock_before(nullptr); }

  static inline ForkSafeMutex* first = nullptr;
  ForkSafeMutex* next_;
};

}  // namespace lazuli
