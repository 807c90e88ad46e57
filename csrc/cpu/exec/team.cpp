#include "cpu/exec/team.h"

#include <omp.h>
#include <pthread.h>

#include <thread>
#include <utility>

namespace lazuli::cpu {
namespace {

constexpr uint64_t kOneFromEnd = uint64_t{1} << 32;

bool has_work(uint64_t bounds) { return bounds % kOneFromEnd < bounds / kOneFromEnd; }

// A forked child would inherit OpenMP's pool without its threads, and wait for them for ever.
// Dissolved before the fork, the pool is made again on each side when it is next needed.
[[maybe_unused]] const int on_fork =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

// Spins briefly, then lets other threads have the core, in case there are more threads than cores.
template <class Done>
void wait_until(Done done) {
  for (int spins = 0; !done(); ++spins) {
    if (spins > 2000) {
      std::this_thread::yield();
    } else {
#ifdef __x86_64__
      __builtin_ia32_pause();
#endif
    }
  }
}

}  // namespace

void Team::gather(int threads, llvm::function_ref<void(Team&)> lead) {
  Team team(std::max(threads, 1));
  if (threads <= 1) {
    lead(team);
    return;
  }
  std::exception_ptr error;
#pragma omp parallel num_threads(threads)
  if (const int thread = omp_get_thread_num(); thread != 0) {
    team.stand_by(thread);
  } else {
    try {
      lead(team);
    } catch (...) {
      error = std::current_exception();
    }
    for (Stretch& stretch : team.stretches_) stretch.dismissed = true;
  }
  if (error) std::rethrow_exception(error);
}

void Team::run(int64_t count, Task task) {
  if (count <= 1 || size() == 1) {
    for (int64_t i = 0; i < count; ++i) task(i, 0);
    return;
  }
  task_ = task;
  unfinished_.store(count, std::memory_order_relaxed);
  for (int thread = size() - 1; thread >= 0; --thread) {
    const uint64_t begin = count * thread / size();
    const uint64_t end = count * (thread + 1) / size();
    stretches_[thread].bounds.store(end * kOneFromEnd + begin, std::memory_order_release);
  }
  work(0);
  wait_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

void Team::work(int thread) {
  int64_t finished = 0;
  for (int step = 0; step < size(); ++step) {
    std::atomic<uint64_t>& stretch = stretches_[(thread + step) % size()].bounds;
    const bool own = step == 0;
    for (uint64_t bounds = stretch.load(std::memory_order_relaxed); has_work(bounds);) {
      const uint64_t rest = own ? bounds + 1 : bounds - kOneFromEnd;
      if (!stretch.compare_exchange_weak(bounds, rest, std::memory_order_acquire)) continue;
      try {
        task_(static_cast<int64_t>(own ? bounds % kOneFromEnd : rest / kOneFromEnd), thread);
      } catch (...) {
        const std::scoped_lock lock(error_mutex_);
        error_ = std::current_exception();
      }
      ++finished;
      bounds = stretch.load(std::memory_order_relaxed);
    }
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Team::stand_by(int thread) {
  const Stretch& own = stretches_[thread];
  while (!own.dismissed) {
    wait_until(
        [&] { return has_work(own.bounds.load(std::memory_order_relaxed)) || own.dismissed; });
    work(thread);
  }
}

}  // namespace lazuli::cpu
