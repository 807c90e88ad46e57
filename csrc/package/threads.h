#pragma once

#include <memory>

#include "executor/team.h"

namespace lazuli::package {

// Threads of an instance's own. They start when they are first needed, and end with it.
class Threads final : public executor::Crew {
 public:
  Threads();
  ~Threads() override;

  // Throws std::system_error, before any of the job is done, if a thread cannot start.
  void run(int threads, Job job, const void* data) override;

 private:
  class Pool;
  void forget_after_fork();

  std::unique_ptr<Pool> pool_;
};

}  // namespace lazuli::package
