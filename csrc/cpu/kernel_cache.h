#pragma once

#include <memory>
#include <unordered_map>

#include "cpu/kernel.h"
#include "cpu/target.h"

namespace lazuli::cpu {

// The kernels of one executable. They are shared with other executables, and their machine code
// is freed when the last one goes.
class KernelSet {
 public:
  explicit KernelSet(const Target& target) : target_(target) {}

  // Returns the kernel's number in this set.
  int request(KernelSpec spec);
  [[nodiscard]] std::span<const KernelSpec> requested() const { return specs_; }
  // Finds each requested kernel in memory or on disk, or compiles it.
  void load(int threads);

  template <class Kernel>
  [[nodiscard]] Kernel::Function function(int number) const {
    return reinterpret_cast<Kernel::Function>(code_[number].get());
  }
  // Equal numbers mean equal kernels, across all sets and for ever.
  [[nodiscard]] int64_t identity(int number) const { return identities_[number]; }
  [[nodiscard]] const Target& target() const { return target_; }
  [[nodiscard]] size_t bytes() const { return bytes_; }

 private:
  const Target& target_;
  std::unordered_map<Words, int, HashWords> numbers_;
  std::vector<KernelSpec> specs_;
  Words key_;
  std::vector<std::shared_ptr<void>> code_;
  std::vector<int64_t> identities_;
  size_t bytes_ = 0;
};

}  // namespace lazuli::cpu
