#pragma once

#include "trace/trace.h"

namespace lazuli::runtime {

// Which of a trace's calls matter, and from where to where each slot's contents do.
struct Liveness {
  explicit Liveness(const trace::Trace& trace)
      : is_needed(trace.nodes.size()),
        first_write(trace.slots.size(), INT32_MAX),
        last_use(trace.slots.size(), -1) {
    for (int node = length(trace.nodes) - 1; node >= 0; --node) {
      const trace::Signature& call = *trace.nodes[node].signature;
      const std::span<const int32_t> slots = trace.slots_of(node);
      bool needed = call.may_fail || call.op->random;
      for (int k = 0; k < length(slots); ++k) {
        if (!trace.writes(node, k)) continue;
        first_write[slots[k]] = node;
        needed |= trace.slots[slots[k]].live || last_use[slots[k]] > node;
      }
      const auto use = [&](int slot) { last_use[slot] = std::max(last_use[slot], node); };
      for (const trace::Requirement& requirement : call.requirements)
        use(slots[requirement.tensor]);
      if (needed) std::ranges::for_each(slots, use);
      is_needed[node] = needed;
    }
  }

  std::vector<bool> is_needed;
  std::vector<int> first_write, last_use;
};

}  // namespace lazuli::runtime
