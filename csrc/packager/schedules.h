// Gives one variant's plans their kernels, weights and state, and writes those that are new.
#pragma once

#include "executor/run.h"
#include "packager/blobs.h"
#include "packager/plans.h"

namespace lazuli::packager {

class Scheduler {
 public:
  // `bindings` has one for each held tensor, which is Unused until that is in the file.
  Scheduler(const loops::Target& target, const Options& options, std::span<const Held> held,
            std::span<package::Binding> bindings, Blobs& blobs);

  // It takes the plans.
  package::Schedule operator()(const Example& example, Planned& planned);
  // Of all kernels that the schedules have asked for.
  [[nodiscard]] std::vector<plan::Image> images() const;

 private:
  package::Binding plain_binding(int held);
  int32_t packed_blob(const Example& example, const package::Schedule& schedule,
                      const plan::Weight& weight);

  const loops::Target target_;
  // Weights are packed for any target, by its own packing kernels compiled for this machine.
  const loops::Target imitation_;
  const int compile_threads_;
  std::span<const Held> held_;
  std::span<package::Binding> bindings_;
  Blobs& blobs_;
  cpu::KernelTable kernels_;
  std::map<int32_t, executor::Code> packing_kernels_;
  std::unordered_map<Words, int32_t, HashWords> packed_;  // The blobs, by their recipes.
};

}  // namespace lazuli::packager
