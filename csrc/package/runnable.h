// A schedule that is ready to run, with the bodies of its branches and loops.
#pragma once

#include "executor/run.h"
#include "package/file.h"

namespace lazuli::package {

// It keeps its plan split for the threads that last ran it, so one thread at a time may use it.
class Runnable {
 public:
  // What an instance gives each run.
  struct Context {
    const File& file;
    std::span<const std::shared_ptr<char>> states;
    executor::Crew& crew;
    int threads;
  };

  Runnable(Schedule schedule, const File& file, std::span<const executor::Code> kernels);

  // It works in at least `least_bytes` of memory. Throws a Failure if a check fails.
  void run(const Context& context, std::span<char* const> inputs, std::span<char* const> outputs,
           int64_t least_bytes = 0);

 private:
  void call(const Context& context, int number, std::span<char* const> operands,
            std::span<char* const> results);

  Schedule schedule_;
  std::vector<executor::Code> kernels_;
  std::vector<char*> weights_, inputs_, outputs_;
  std::vector<std::vector<Runnable>> bodies_;  // Of each routine.
  int threads_ = 0;
};

}  // namespace lazuli::package
