// Decides which weights are packed for a run, and keeps them so.
#pragma once

#include "base/derived.h"
#include "base/residence.h"
#include "executor/run.h"

namespace lazuli::cpu {

// The contents of a buffer that only GEMMs have read, in the form in which they read it.
class PackedWeight final : public Remote {
 public:
  PackedWeight(plan::Weight weight, std::shared_ptr<char> panels)
      : weight(std::move(weight)), panels(std::move(panels)) {}

  [[nodiscard]] int64_t bytes() const override { return weight.source_end; }
  void download(char* to) const override;

  const plan::Weight weight;
  const std::shared_ptr<char> panels;
};

// The weight's panels if `derived` keeps them, or finds them worth keeping now; and otherwise null.
// Its input starts at `offset` in the memory that `derived` belongs to. The run will need
// `run_bytes` beside it.
std::shared_ptr<char> kept_panels(const plan::Weight& weight, Derived& derived, int64_t offset,
                                  int64_t run_bytes, std::span<const executor::Code> kernels,
                                  const executor::Arguments& arguments);

// The same for a weight of a narrow form, whose input is at `data`.
std::shared_ptr<char> kept_narrow(const plan::Weight& weight, Derived& derived, int64_t offset,
                                  int64_t run_bytes, const char* data);

}  // namespace lazuli::cpu
