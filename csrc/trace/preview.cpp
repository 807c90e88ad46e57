#include "trace/preview.h"

#include <cstring>

#include "trace/invoke.h"

namespace lazuli::trace {
namespace {

// In elements: enough for labels and positions, but not for a model.
constexpr int64_t kMostWork = 1 << 20;
// That allows the host 64 calls. A remote trace gets a few for each layer of a large model.
constexpr int64_t kWorkOfACall = 1 << 14, kWorkOfACallIfRemote = 1 << 10;

bool holds_floats(const Layout& layout) { return c10::isFloatingType(layout.dtype); }

// Whether every back end gives the same bits on integers. Other operators may round inside, break
// ties, or order the writes to a repeated index.
bool has_one_result(const Signature& call) {
  // clang-format off
  static const std::vector<std::string_view> exact{
      "all", "amax", "amin", "any", "arange", "cat", "clone", "constant_pad_nd", "copy", "cumsum",
      "fill", "flip", "full", "full_like", "gather", "index", "index_select", "masked_fill", "max",
      "min", "new_full", "roll", "shard", "stack", "sum", "tril", "triu", "where", "zero"};
  // clang-format on
  const auto is_a_float = [](const Argument& x) { return x.is_number() && holds_floats(x.layout); };
  return call.route == Route::Generated &&
         (call.op->pointwise || contains(exact, call.op->family)) &&
         std::ranges::none_of(call.results, holds_floats) &&
         std::ranges::none_of(call.arguments, is_a_float);
}

}  // namespace

Preview::Preview(Trace& trace, Memory& inputs, bool is_remote, int wanted)
    : trace_(trace),
      values_(trace.slots.size()),
      known_(trace.slots.size(), Known::Exactly),
      needed_(trace.slots.size()),
      kept_(trace.slots.size()),
      checkable_(trace.nodes.size()),
      chosen_(trace.nodes.size()) {
  survey(inputs, is_remote);
  const int64_t cost_of_a_call = is_remote ? kWorkOfACallIfRemote : kWorkOfACall;
  if (wanted >= 0) kept_[wanted] = known_[wanted] == Known::Exactly;
  int64_t work = choose_calls(cost_of_a_call);
  if (is_remote) {
    for (int slot = 0; slot < length(kept_); ++slot) {
      if (needed_[slot] && trace.slots[slot].is_output() && known_[slot] == Known::Exactly)
        kept_[slot] = true;
    }
    work = choose_calls(cost_of_a_call);
  }
  try {
    if (work <= kMostWork) {
      run(inputs);
      return;
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the trace will meet it too.
  }
  kept_.assign(kept_.size(), false);
}

memory::Block Preview::take(int slot) {
  return kept_[slot] ? std::move(values_.made[slot].block) : nullptr;
}

void Preview::survey(const Memory& inputs, bool is_remote) {
  for (int slot = 0; is_remote && slot < length(known_); ++slot) {
    const Residence* residence = inputs.buffers[slot].residence;
    const bool is_large = trace_.slots[slot].bytes > Residence::kMostBytesKept;
    if (is_large && residence != nullptr && !residence->on_host) known_[slot] = Known::No;
  }
  for (int node = 0; node < length(trace_.nodes); ++node) {
    const Signature& call = *trace_.nodes[node].signature;
    const std::span<const int32_t> slots = trace_.slots_of(node);
    const auto known = [&](const Argument* tensor) {
      const int slot = slots[tensor->tensor];
      if (!holds_floats(tensor->layout)) return known_[slot];
      // Otherwise a small model would run twice.
      if (is_remote && trace_.slots[slot].input) return Known::No;
      return std::min(known_[slot], Known::Roughly);
    };
    checkable_[node] = !trace_.nodes[node].checked && !call.requirements.empty() &&
                       std::ranges::all_of(call.requirements, [&](const Requirement& each) {
                         return known(call.tensors[each.tensor]) != Known::No;
                       });
    Known made = call.op->random || call.may_fail ? Known::No : Known::Exactly;
    for (const Argument* tensor : call.tensors) made = std::min(made, known(tensor));
    if (made == Known::Exactly && !has_one_result(call)) made = Known::Roughly;
    for (int k = 0; k < length(slots); ++k) {
      if (trace_.writes(node, k)) known_[slots[k]] = made;
    }
  }
}

// Returns their work.
int64_t Preview::choose_calls(int64_t cost_of_a_call) {
  needed_ = kept_;
  int64_t work = 0;
  for (int node = length(trace_.nodes) - 1; node >= 0 && work <= kMostWork; --node) {
    const Signature& call = *trace_.nodes[node].signature;
    const std::span<const int32_t> slots = trace_.slots_of(node);
    for (int k = 0; k < length(slots); ++k) {
      if (needed_[slots[k]] && trace_.writes(node, k)) chosen_[node] = true;
    }
    for (int i = 0; checkable_[node] && i < length(call.requirements); ++i)
      needed_[slots[call.requirements[i].tensor]] = true;
    if (!chosen_[node]) continue;
    for (const int slot : slots) needed_[slot] = true;
    work += cost_of_a_call;
    for (const Argument* tensor : call.tensors) work += tensor->layout.numel();
    for (const Layout& result : call.results) work += result.numel();
  }
  return work;
}

void Preview::run(Memory& inputs) {
  const PlainDispatch plain;
  for (int slot = 0; slot < length(trace_.slots); ++slot) {
    const Slot& info = trace_.slots[slot];
    if (!needed_[slot] || !info.input) continue;
    const char* original = values_.buffers[slot].data = inputs.fetch(slot);
    if (info.written) std::memcpy(values_.make(slot, info.bytes), original, info.bytes);
  }
  for (int node = 0; node < length(trace_.nodes); ++node) {
    const Signature& call = *trace_.nodes[node].signature;
    const auto holds = [&](const Requirement& requirement) {
      const Argument& tensor = *call.tensors[requirement.tensor];
      const char* data = values_.buffers[trace_.slots_of(node)[tensor.tensor]].data;
      const int64_t offset = trace_.params_of(node)[tensor.param] * tensor.layout.item_bytes();
      return data != nullptr && is_met(requirement, tensor.layout, data + offset);
    };
    if (checkable_[node])
      trace_.nodes[node].checked = std::ranges::all_of(call.requirements, holds);
    if (chosen_[node]) run_node(trace_, node, values_);
  }
}

}  // namespace lazuli::trace
