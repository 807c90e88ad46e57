#include "package/threads.h"

#include <chrono>
#include <condition_variable>
#include <deque>
#include <thread>

#include "package/forks.h"

namespace lazuli::package {

class Threads::Pool {
 public:
  ~Pool() {
    post(static_cast<int>(helpers_.size()), Dismissed);
    for (Helper& helper : helpers_) {
      if (helper.thread.joinable()) helper.thread.join();
    }
  }

  void run(int helpers, Job job, const void* data) {
    if (std::ssize(helpers_) < helpers) helpers_.resize(helpers);
    for (int i = 0; i < helpers; ++i) {
      Helper& helper = helpers_[i];
      if (!helper.thread.joinable()) helper.thread = std::thread([&, i] { serve(helper, i + 1); });
    }
    job_ = job;
    data_ = data;
    post(helpers, Called);
    job(data, 0);
    for (int i = 0; i < helpers; ++i) {
      // A short run does not wait for a thread to wake.
      Status called = Called;
      helpers_[i].status.compare_exchange_strong(called, Idle);
      while (helpers_[i].status != Idle) std::this_thread::yield();
    }
  }

  const int64_t depth = fork_depth();

 private:
  enum Status : uint8_t { Idle, Called, Working, Dismissed };
  struct alignas(64) Helper {
    std::atomic<Status> status = Idle;
    std::condition_variable woken;
    std::thread thread;
  };

  void post(int helpers, Status status) {
    {
      const std::scoped_lock lock(mutex_);
      for (int i = 0; i < helpers; ++i) helpers_[i].status = status;
    }
    for (int i = 0; i < helpers; ++i) helpers_[i].woken.notify_one();
  }

  void serve(Helper& helper, int number) {
    using Clock = std::chrono::steady_clock;
    // Several times what waking takes, and enough to bridge the calls of a loop in Python.
    constexpr std::chrono::microseconds kSpinning(500);
    while (true) {
      for (const auto end = Clock::now() + kSpinning;
           helper.status == Idle && Clock::now() < end;) {
        std::this_thread::yield();
      }
      if (helper.status == Idle) {
        std::unique_lock lock(mutex_);
        helper.woken.wait(lock, [&] { return helper.status != Idle; });
      }
      Status status = Called;
      if (helper.status.compare_exchange_strong(status, Working)) {
        job_(data_, number);
        helper.status = Idle;
      } else if (status == Dismissed) {
        return;
      }
    }
  }

  std::deque<Helper> helpers_;
  std::mutex mutex_;
  Job job_ = nullptr;
  const void* data_ = nullptr;
};

Threads::Threads() = default;

Threads::~Threads() { forget_after_fork(); }

// A child has the pool without its threads, so it can neither use nor destroy that.
void Threads::forget_after_fork() {
  if (pool_ && pool_->depth != fork_depth()) {
    [[maybe_unused]] const Pool* abandoned = pool_.release();
  }
}

void Threads::run(int threads, Job job, const void* data) {
  forget_after_fork();
  if (!pool_) pool_ = std::make_unique<Pool>();
  pool_->run(threads - 1, job, data);
}

}  // namespace lazuli::package
