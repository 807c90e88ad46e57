#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include <atomic>
#include <exception>
#include <mutex>
#include <vector>

namespace lazuli::cpu {

// PyTorch's OpenMP threads, held for a whole run of kernels: waking them for each one would cost
// more than a small kernel does.
class Team {
 public:
  using Task = llvm::function_ref<void(int64_t task, int thread)>;
  static constexpr int64_t kMaxTasks = INT32_MAX;

  // Runs `lead` on the calling thread, while the others stand by for its calls to run().
  static void gather(int threads, llvm::function_ref<void(Team&)> lead);

  // Each thread starts on its own stretch of the tasks, so that it meets the data it wrote last,
  // then takes from the ends of the others'. Rethrows what a task threw.
  void run(int64_t count, Task task);

  [[nodiscard]] int size() const { return static_cast<int>(stretches_.size()); }

 private:
  explicit Team(int threads) : stretches_(threads) {}
  void work(int thread);
  void stand_by(int thread);

  // The next task in the low half, the end in the high half.
  struct alignas(64) Stretch {
    std::atomic<uint64_t> bounds = 0;
    std::atomic<bool> dismissed = false;
  };
  std::vector<Stretch> stretches_;
  Task task_;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;
  std::mutex error_mutex_;
  std::exception_ptr error_;
};

}  // namespace lazuli::cpu
