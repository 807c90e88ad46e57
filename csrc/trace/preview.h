#pragma once

#include "trace/replay.h"

namespace lazuli::trace {

// Computes small values of a trace that has yet to run, such as labels and positions, with ATen.
// It changes no input, and gives up rather than do much work.
class Preview {
 public:
  // Marks as checked each call whose requirements it finds to be met. `wanted` is a slot, or -1.
  // Where the trace `is_remote`, more work pays, since the alternative is to wait for it.
  Preview(Trace& trace, Memory& inputs, bool is_remote, int wanted = -1);

  // What a slot will hold at the end of the trace, bit for bit; or null. It is known of `wanted`,
  // and of the outputs that a check has needed, as far as they follow from integers alone.
  memory::Block take(int slot);

 private:
  enum class Known : uint8_t { No, Roughly, Exactly };

  void survey(const Memory& inputs, bool is_remote);
  int64_t choose_calls(int64_t cost_of_a_call);
  void run(Memory& inputs);

  Trace& trace_;
  Memory values_;
  std::vector<Known> known_;              // By slot, at the end.
  std::vector<bool> needed_, kept_;       // By slot: at some point, and at the end.
  std::vector<bool> checkable_, chosen_;  // By node.
};

}  // namespace lazuli::trace
