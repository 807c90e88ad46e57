#include "trace/replay.h"

#include <cstring>

#include "base/error.h"
#include "trace/invoke.h"

namespace lazuli::trace {

void run_node(const Trace& trace, int node, Memory& memory) {
  const Signature& signature = *trace.nodes[node].signature;
  const std::span<const int32_t> slots = trace.slots_of(node);
  const std::span<const ir::Word> params = trace.params_of(node);
  const auto storage = [&](int slot) {
    const int64_t bytes = trace.slots[slot].bytes;
    if (memory.buffers[slot].data == nullptr) std::memset(memory.make(slot, bytes), 0, bytes);
    return borrowed_storage(memory.buffers[slot].data, bytes);
  };
  Small<at::Tensor> tensors;
  for (const Argument* tensor : signature.tensors) {
    tensors.push_back(
        tensor_on(storage(slots[tensor->tensor]), tensor->layout, params[tensor->param]));
  }
  // The results get their memory first, since the operator may also write an operand.
  for (const int slot : slots.subspan(tensors.size())) storage(slot);
  const Small<at::Tensor> results = invoke(signature, params, tensors);
  size_t next = tensors.size();
  for (int i = 0; i < length(results); ++i) {
    if (!signature.results[i].defined()) continue;
    const at::Tensor place = tensor_on(storage(slots[next++]), signature.results[i]);
    // A graph traced for the device may expect statistics that the CPU's kernel leaves empty.
    if (results[i].defined() && results[i].numel() > 0 && place.numel() > 0) {
      copy_into(place, results[i].reshape(place.sizes()));
    }
  }
}

namespace {

// Inputs have been written by now, so the failure must be reported even without memory for this.
void say_where(c10::Error& error, const Trace::Node& node) try {
  error.add_context(str("raised by ", node.signature->text(),
                        node.source != nullptr ? ", called at " + node.source->line : ""));
} catch (const std::bad_alloc&) {
  return;
}

}  // namespace

std::optional<Failure> replay(const Trace& trace, Memory& memory, int first_node) {
  const PlainDispatch plain;
  std::vector<int> last_use(trace.slots.size());
  for (int node = 0; node < length(trace.nodes); ++node) {
    for (const int slot : trace.slots_of(node)) last_use[slot] = node;
  }
  for (int node = first_node; node < length(trace.nodes); ++node) {
    const Trace::Node& current = trace.nodes[node];
    try {
      run_node(trace, node, memory);
    } catch (c10::Error& error) {
      say_where(error, current);
      return Failure{node, std::current_exception()};
    } catch (const std::exception&) {
      return Failure{node, std::current_exception()};
    }
    for (const int slot : trace.slots_of(node)) {
      if (last_use[slot] == node && !trace.slots[slot].live) memory.made[slot] = {};
    }
  }
  return std::nullopt;
}

}  // namespace lazuli::trace
