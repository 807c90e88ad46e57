// Makes a fork wait until no other thread is at work.
#include "observe/host.h"

#include <chrono>
#include <utility>

namespace lazuli::host {
namespace {

using namespace std::chrono_literals;

// Forks are rare, so threads poll: the child would inherit a condition variable in any state.
constexpr auto kPoll = 100us;
// Longer than most steps and compiles take.
constexpr auto kFirstPatience = 500ms;

std::atomic<int> threads_at_work = 0;
std::atomic<bool> is_closed = false;
thread_local int depth = 0;
thread_local bool has_closed = false;
thread_local int outer_locks = 0;

bool must_wait() { return is_closed && !has_closed; }

void wait_for_fork() {
  without_gil([] {
    while (is_closed) std::this_thread::sleep_for(kPoll);
  });
}

void start_work() {
  if (depth++ > 0) return;
  for (++threads_at_work; must_wait(); ++threads_at_work) {
    --threads_at_work;
    wait_for_fork();
  }
}

// It waits here too. In its Python it could take one of PyTorch's locks, and then give up the GIL.
void end_work() {
  if (--depth > 0) return;
  --threads_at_work;
  if (must_wait()) wait_for_fork();
}

bool close_within(std::chrono::milliseconds patience) {
  while (is_closed.exchange(true)) std::this_thread::sleep_for(kPoll);
  const auto deadline = std::chrono::steady_clock::now() + patience;
  while (threads_at_work > 0) {
    if (std::chrono::steady_clock::now() > deadline) {
      is_closed = false;
      return false;
    }
    std::this_thread::sleep_for(kPoll);
  }
  return true;
}

}  // namespace

AtWork::AtWork() { start_work(); }
AtWork::~AtWork() { end_work(); }

void before_fork() {
  // The others may be waiting for this thread. Its child can only go on to `exec`.
  if (outer_locks > 0) return;
  if (depth > 0) --threads_at_work;
  const bool was_open = !is_closed.exchange(true);
  if (!was_open || threads_at_work > 0) {
    if (was_open) is_closed = false;
    without_gil([] {
      // A thread that is held up may have a lock of Python's that one at work needs, so now and
      // then all go on.
      for (auto patience = kFirstPatience; !close_within(patience); patience *= 2)
        std::this_thread::sleep_for(patience / 16);
    });
  }
  has_closed = true;
  if (depth > 0) ++threads_at_work;
}

void after_fork(bool in_child) {
  if (in_child) threads_at_work = depth > 0 ? 1 : 0;
  if (std::exchange(has_closed, false) || in_child) is_closed = false;
}

void OuterMutex::refuse_reentry() {
  throw std::runtime_error(
      "lazuli cannot be used by a finalizer or a signal handler that interrupts a step");
}

void OuterMutex::lock() {
  if (is_mine()) refuse_reentry();
  start_work();
  if (!mutex_.try_lock()) without_gil([&] { mutex_.lock(); });
  owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  ++outer_locks;
}

void OuterMutex::unlock() {
  --outer_locks;
  owner_.store({}, std::memory_order_relaxed);
  mutex_.unlock();
  end_work();
}

OuterMutex& storage_mutex() {
  static auto* const mutex = new OuterMutex;
  return *mutex;
}

}  // namespace lazuli::host
