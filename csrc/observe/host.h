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

// Throws lazuli.FallbackError in a form that PyTorch's bindings hand on unchanged.
inline void (*refuse_fallback)(const std::string& message) = [](const std::string& message) {
  throw std::runtime_error(message);
};

// Lets go of the GIL meanwhile, if this thread holds it.
using Work = llvm::function_ref<void()>;
inline void (*without_gil)(Work work) = [](Work work) { work(); };

// A lock under which the GIL may be taken, because nobody keeps the GIL while waiting for it.
class OuterMutex {
 public:
  void lock() {
    if (!mutex_.try_lock()) {
      if (is_mine()) {
        throw std::runtime_error(
            "lazuli cannot be used by a finalizer or a signal handler that interrupts a step");
      }
      without_gil([&] { mutex_.lock(); });
    }
    owner_.store(std::this_thread::get_id(), std::memory_order_relaxed);
  }

  void unlock() {
    owner_.store({}, std::memory_order_relaxed);
    mutex_.unlock();
  }

  [[nodiscard]] bool is_mine() const {
    return owner_.load(std::memory_order_relaxed) == std::this_thread::get_id();
  }

 private:
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
};

}  // namespace lazuli::host
