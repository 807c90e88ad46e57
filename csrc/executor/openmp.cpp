// Teams on OpenMP's threads.
#include <omp.h>
#include <pthread.h>

#include "executor/team.h"

namespace lazuli::executor {
namespace {

// A forked child would inherit OpenMP's pool without its threads, and wait for them for ever.
// Dissolved before the fork, the pool is made again on each side when it is next needed.
[[maybe_unused]] const int on_fork =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);

// To ThreadSanitizer, all that a thread did before this happens before what another does after it.
[[gnu::noinline]] void cross() {
#ifdef __SANITIZE_THREAD__
  static std::atomic<int> edge = 0;
  edge.fetch_add(1);
#endif
}

class OpenMpCrew final : public Crew {
 public:
  // ThreadSanitizer cannot see how OpenMP hands over its arguments and joins, so this function is
  // hidden from it, and `cross` shows it the same order.
  [[gnu::no_sanitize_thread]] void run(int threads, Job job, const void* data) override {
    cross();
#pragma omp parallel num_threads(threads)
    {
      cross();
      job(data, omp_get_thread_num());
      cross();
    }
    cross();
  }
};

}  // namespace

Crew& openmp_crew() {
  static auto* const crew = new OpenMpCrew;
  return *crew;
}

}  // namespace lazuli::executor
