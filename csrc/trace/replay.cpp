#include "trace/replay.h"

#include <cstring>

#include "base/error.h"
#include "trace/invoke.h"

namespace lazuli::trace {
namespace {

// The elements that requirements_hold may compute: labels and positions, but not a model.
constexpr int64_t kMaxCheckWork = 1 << 20;
constexpr int kMaxCheckNodes = 64;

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

bool requirements_hold(const Trace& trace, const std::vector<int>& nodes, Memory& memory) {
  std::vector<bool> needed(trace.slots.size());
  std::vector<int> to_run;
  int64_t work = 0;
  for (int node = nodes.back(), unseen = length(nodes); node >= 0; --node) {
    const std::span<const int32_t> slots = trace.slots_of(node);
    bool runs = false;
    for (int k = 0; k < length(slots); ++k) runs |= needed[slots[k]] && trace.writes(node, k);
    const Signature& signature = *trace.nodes[node].signature;
    if (unseen > 0 && nodes[unseen - 1] == node) {
      --unseen;
      if (signature.may_fail) return false;
      for (const Requirement& requirement : signature.requirements)
        needed[slots[requirement.tensor]] = true;
    }
    if (!runs) continue;
    to_run.push_back(node);
    for (const int slot : slots) needed[slot] = true;
    for (const Argument* tensor : signature.tensors) work += tensor->layout.numel();
    if (work > kMaxCheckWork || length(to_run) > kMaxCheckNodes) return false;
  }

  const PlainDispatch plain;
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    const Slot& info = trace.slots[slot];
    if (!needed[slot] || !info.input) continue;
    const char* original = memory.fetch(slot);
    if (info.written) std::memcpy(memory.make(slot, info.bytes), original, info.bytes);
  }
  const auto run_before = [&](int end) {
    for (; !to_run.empty() && to_run.back() < end; to_run.pop_back())
      run_node(trace, to_run.back(), memory);
  };
  try {
    for (const int node : nodes) {
      run_before(node);
      const Signature& signature = *trace.nodes[node].signature;
      for (const Requirement& requirement : signature.requirements) {
        const Argument& tensor = *signature.tensors[requirement.tensor];
        const char* data = memory.buffers[trace.slots_of(node)[tensor.tensor]].data;
        const int64_t offset = trace.params_of(node)[tensor.param] * tensor.layout.item_bytes();
        if (data == nullptr || !is_met(requirement, tensor.layout, data + offset)) return false;
      }
    }
  } catch (const std::exception&) {
    return false;
  }
  return true;
}

}  // namespace lazuli::trace
