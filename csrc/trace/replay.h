#pragma once

#include <exception>

#include "ir/executable.h"
#include "trace/trace.h"

namespace lazuli::trace {

// The memory of a trace's slots. The caller provides that of the inputs.
struct Memory {
  explicit Memory(size_t slots) : buffers(slots), made(slots) {}

  char* make(int slot, int64_t bytes) {
    made[slot].block = memory::result(bytes);
    return buffers[slot].data = made[slot].block.get();
  }

  // Brings a slot's contents to the host.
  char* fetch(int slot) {
    ir::InputBuffer& buffer = buffers[slot];
    if (buffer.residence != nullptr) buffer.data = buffer.residence->fetch();
    return buffer.data;
  }

  std::vector<ir::InputBuffer> buffers;
  std::vector<Residence> made;
};

struct Failure {
  int node;
  std::exception_ptr error;
};

// Runs a trace with ATen, operator by operator: the reference for everything else. If one raises,
// memory is left as eager would leave it.
std::optional<Failure> replay(const Trace& trace, Memory& memory, int first_node = 0);

// One call of that. It throws what the operator does.
void run_node(const Trace& trace, int node, Memory& memory);

}  // namespace lazuli::trace
