#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <span>

namespace lazuli::executor {

// For each turn of a loop that waits for another thread.
inline void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Where a team's threads come from.
class Crew {
 public:
  using Job = void (*)(const void* data, int thread);

  virtual ~Crew() = default;
  // Does the job as thread 0 on the calling thread, and as the others on threads of its own. One
  // that has not started when thread 0 is done may be left out.
  virtual void run(int threads, Job job, const void* data) = 0;
};

// OpenMP's threads, which are PyTorch's too. The runtime of packages is built without them.
Crew& openmp_crew();

// Threads that are held for a whole run of kernels: waking them for each one would cost more than a
// small kernel does. It allocates nothing.
class Team {
 public:
  // Runs `lead(team)` on the calling thread, while the others stand by for its calls to run().
  template <class Lead>
  static void gather(Crew& crew, int threads, const Lead& lead) {
    gather(crew, threads, &lead,
           [](const void* f, Team& team) { (*static_cast<const Lead*>(f))(team); });
  }

  // Calls `task(i, thread)` for each i below `count`, on about that many threads. Each starts on
  // its own stretch of the tasks, so that it meets the data it wrote last, then takes from the ends
  // of others'. Rethrows what a task threw.
  template <class Task>
  void run(int threads, int64_t count, const Task& task) {
    if (threads <= 1 || count <= 1 || size() == 1 || epoch_ == kLastEpoch) {
      for (int64_t i = 0; i < count; ++i) task(i, 0);
      return;
    }
    posted_.task = &task;
    posted_.call = [](const void* f, int64_t i, int thread) {
      (*static_cast<const Task*>(f))(i, thread);
    };
    share(threads, count);
  }

  [[nodiscard]] int size() const { return static_cast<int>(stretches_.size()); }

 private:
  // A launch, as one word that the leader broadcasts. The epoch counts them.
  struct Launch {
    uint32_t epoch;
    uint16_t threads, bundles;
  };
  // How many of a thread's bundles have been taken from each end. Those of an earlier epoch count
  // as none, so the leader has no stretch to set up.
  struct Taken {
    uint32_t epoch;
    uint16_t front, back;
  };
  struct alignas(64) Stretch {
    std::atomic<Taken> taken{};
  };
  // It dismisses the team. After so many launches, the leader does the rest alone.
  static constexpr uint32_t kDismissed = UINT32_MAX;
  static constexpr uint32_t kLastEpoch = kDismissed - 1;

  explicit Team(std::span<Stretch> stretches) : stretches_(stretches) {}
  static void gather(Crew& crew, int threads, const void* lead, void (*call)(const void*, Team&));
  void share(int threads, int64_t count);
  int64_t take_from(Launch launch, int owner, int thread);
  void work(Launch launch, int thread);
  void stand_by(int thread);

  std::span<Stretch> stretches_;
  // One cache line. The rest of it is read only with a bundle in hand, and so cannot change then.
  struct alignas(64) {
    std::atomic<Launch> launch{};
    const void* task = nullptr;
    void (*call)(const void*, int64_t, int) = nullptr;
    int64_t count = 0;
  } posted_;
  alignas(64) std::atomic<int64_t> unfinished_ = 0;  // Bundles.
  alignas(64) uint32_t epoch_ = 0;
  std::mutex error_mutex_;
  std::exception_ptr error_;
};

// Calls `work(i)` for each i below `count`, on a team of OpenMP's threads.
inline void in_parallel(int threads, int64_t count, const auto& work) {
  Team::gather(openmp_crew(), count > 1 ? threads : 1, [&](Team& team) {
    team.run(team.size(), count, [&](int64_t i, int /*thread*/) { work(i); });
  });
}

}  // namespace lazuli::executor
