// A step's inputs are part of its key in the cache, so the back end is told only as much of them as
// it can use.
#pragma once

#include "trace/replay.h"

namespace lazuli::runtime {

// Changes a trace and its memory, and at the end of its life changes the trace back.
// - A back end with memory of its own keeps whole storages, and is told which it may take. The
//   host checks what indices it can for it, and keeps its own copy of those that are results.
// - For any other, a storage of which one dense stretch is read shrinks to that stretch. Then
//   neither its size nor the stretch's place makes a new trace.
class FittedInputs {
 public:
  FittedInputs(trace::Trace& trace, trace::Memory& memory);
  FittedInputs(const FittedInputs&) = delete;
  FittedInputs& operator=(const FittedInputs&) = delete;
  ~FittedInputs();

 private:
  // Sizes and offsets in the trace, each with the value that it is to have next.
  std::vector<std::pair<int64_t*, int64_t>> changes_;
  std::vector<std::pair<Residence*, memory::Block>> copies_;
};

}  // namespace lazuli::runtime
