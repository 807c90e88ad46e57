// Work stealing without locks: each thread has a stretch of the tasks, which others may take from.
#include "executor/team.h"

#include <alloca.h>

#include <algorithm>
#include <memory>
#include <thread>
#include <utility>

namespace lazuli::executor {
namespace {

// Spins briefly, then lets other threads have the core, in case there are more threads than cores.
template <class Done>
void wait_until(Done done) {
  for (int spins = 0; !done(); ++spins) {
    if (spins > 2000) {
      std::this_thread::yield();
    } else {
      relax();
    }
  }
}

}  // namespace

void Team::gather(Crew& crew, int threads, const void* lead, void (*call)(const void*, Team&)) {
  threads = std::max(threads, 1);
  size_t room = (threads + 1) * sizeof(Stretch);
  void* stack = alloca(room);
  const std::span stretches(
      static_cast<Stretch*>(std::align(alignof(Stretch), threads * sizeof(Stretch), stack, room)),
      threads);
  std::ranges::uninitialized_default_construct(stretches);
  Team team(stretches);
  if (threads == 1) {
    call(lead, team);
    return;
  }
  std::exception_ptr error;
  const auto job = [&](int thread) {
    if (thread != 0) {
      team.stand_by(thread);
      return;
    }
    try {
      call(lead, team);
    } catch (...) {
      error = std::current_exception();
    }
    team.posted_.launch.store({kDismissed, 0, 0}, std::memory_order_relaxed);
  };
  crew.run(
      threads, [](const void* f, int thread) { (*static_cast<decltype(&job)>(f))(thread); }, &job);
  if (error) std::rethrow_exception(error);
}

// What the leader does here is the same for any number of threads, unless one is late.
void Team::share(int threads, int64_t count) {
  // Looking at a stretch takes its cache line from an owner that is most likely about to finish.
  constexpr int kSpinsBeforeALook = 64;
  // A bundle is one task, unless there are more than a Launch can count.
  const auto bundles = static_cast<uint16_t>(std::min<int64_t>(count, UINT16_MAX));
  const Launch launch{++epoch_, static_cast<uint16_t>(std::min<int>({threads, size(), bundles})),
                      bundles};
  posted_.count = count;
  unfinished_.store(bundles, std::memory_order_relaxed);
  posted_.launch.store(launch, std::memory_order_release);
  work(launch, 0);
  // The leader alone looks at every stretch: an owner may have no core, or may never have started.
  int owner = launch.threads - 1;
  int spins = 0;
  wait_until([&] {
    if (owner > 0 && ++spins >= kSpinsBeforeALook) {
      const int64_t finished = take_from(launch, owner--, 0);
      if (finished > 0) unfinished_ -= finished;
      if (finished == 0) spins = 0;
    }
    return unfinished_.load(std::memory_order_acquire) == 0;
  });
  if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
}

// Runs a stretch's bundles until it has none, and returns how many. A launch that is over has left
// its epoch in all of its stretches, so a thread that comes late takes nothing.
int64_t Team::take_from(Launch launch, int owner, int thread) {
  std::atomic<Taken>& stretch = stretches_[owner].taken;
  const uint32_t begin = uint32_t{launch.bundles} * owner / launch.threads;
  const uint32_t end = uint32_t{launch.bundles} * (owner + 1) / launch.threads;
  int64_t finished = 0;
  for (Taken seen = stretch.load(std::memory_order_relaxed); seen.epoch <= launch.epoch;) {
    Taken taken = seen.epoch == launch.epoch ? seen : Taken{launch.epoch, 0, 0};
    if (begin + taken.front + taken.back == end) break;
    const int64_t bundle = owner == thread ? begin + taken.front++ : end - ++taken.back;
    if (!stretch.compare_exchange_weak(seen, taken, std::memory_order_relaxed)) continue;
    try {
      const auto first_of = [&](int64_t i) {
        return posted_.count == launch.bundles ? i : posted_.count * i / launch.bundles;
      };
      for (int64_t i = first_of(bundle); i < first_of(bundle + 1); ++i)
        posted_.call(posted_.task, i, thread);
    } catch (...) {
      const std::scoped_lock lock(error_mutex_);
      error_ = std::current_exception();
    }
    ++finished;
    seen = stretch.load(std::memory_order_relaxed);
  }
  return finished;
}

// A thread helps those 1, 2, 4, ... places on. If each looked at all, the misses on their cache
// lines would grow with the square of the team.
void Team::work(Launch launch, int thread) {
  int64_t finished = take_from(launch, thread, thread);
  for (int distance = 1; distance < launch.threads; distance *= 2) {
    finished += take_from(launch, (thread + distance) % launch.threads, thread);
  }
  if (finished > 0) unfinished_.fetch_sub(finished, std::memory_order_release);
}

void Team::stand_by(int thread) {
  for (Launch launch{}; launch.epoch != kDismissed;) {
    const uint32_t done = launch.epoch;
    wait_until(
        [&] { return (launch = posted_.launch.load(std::memory_order_acquire)).epoch != done; });
    if (thread < launch.threads) work(launch, thread);
  }
}

}  // namespace lazuli::executor
