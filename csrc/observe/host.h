#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <atomic>
#include <mutex>
#include <stdexcept>
#include <thread>

#include "observe/source.h"

// What only the interpreter can do. These may take the GIL, so no lock of ours may be held
// but an OuterMutex.
namespace lazuli::host {

// The innermost frame outside PyTorch and Lazuli, or null. Its phase takes the whole stack to find.
inline const Source* (*source)(bool with_phase) = [](bool) -> const Source* { return nullptr; };

inline void (*warn)(const std::string& message) = [](const std::string&) {};

// Calls `farewell` once Python is done with this thread, if it knows it. `Thread.join` returns
// after that, but before C++ has destroyed the thread's variables.
inline void (*at_thread_end)(void (*farewell)(void*), void* argument) = [](auto, auto) {};

// Throws lazuli.FallbackError in a form that PyTorch's bindings hand on unchanged.
inline void (*refuse_fallback)(const std::string& message) = [](const std::string& message) {
  throw std::runtime_error(message);
};

// Lets go of the GIL meanwhile, if this thread holds it.
using Work = llvm::function_ref<void()>;
inline void (*without_gil)(Work work) = [](Work work) { work(); };

// A fork waits until no other thread holds one of these, so that the child finds no lock taken and
// nothing half made: not ours, a static variable's, or one in LLVM or ATen. Whoever works without
// the GIL holds one. It may let go of the GIL to wait, at either end of its life.
class AtWork {
 public:
  AtWork();
  AtWork(const AtWork&) = delete;
  AtWork& operator=(const AtWork&) = delete;
  ~AtWork();
};
// For Python's hooks. Those of `pthread_atfork` come too late: by then the interpreter holds locks
// that a thread at work may need.
void before_fork();
void after_fork(bool in_child);

// A lock under which the GIL may be taken, because nobody keeps the GIL while waiting for it.
// Its holder is at work.
class OuterMutex {
 public:
  void lock();
  void unlock();
  // For a thread that would wait for itself.
  [[noreturn]] static void refuse_reentry();

 private:
  [[nodiscard]] bool is_mine() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

// It guards the device's steps and storages, and where their contents reside.
OuterMutex& storage_mutex();

}  // namespace lazuli::host
