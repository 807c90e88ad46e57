// Records into this thread's step, and ends what has to end before a storage is used.
#include "device/step.h"

#include <c10/core/GradMode.h>

#include <cstring>
#include <unordered_set>

#include "base/settings.h"
#include "device/capture.h"
#include "device/pending.h"
#include "observe/metrics.h"
#include "runtime/ledger.h"
#include "trace/invoke.h"
#include "trace/preview.h"
#include "xla/arrays.h"

namespace lazuli::device::step {
namespace {

using trace::Argument;
using trace::Signature;

// Growing comes first, so that a call is recorded whole or not at all.
void make_room(Step& step, std::span<State* const> operands, size_t results, size_t params) {
  const auto grow = [](auto& items, size_t more) {
    if (items.capacity() - items.size() < more) items.reserve(2 * items.size() + more);
  };
  grow(step.trace.nodes, 1);
  grow(step.trace.params, params);
  grow(step.trace.wiring, operands.size() + results);
  grow(step.trace.slots, operands.size() + results);
  grow(step.states, operands.size() + results);
  for (State* state : operands) {
    if (step.slot_of(*state) < 0) grow(state->users, 1);
  }
}

int wire(Step& step, State& state, bool written) {
  int slot = step.slot_of(state);
  if (slot < 0) {
    slot = length(step.states);
    step.states.push_back(StateRef::reclaim_copy(&state));
    step.trace.slots.push_back({.bytes = state.bytes,
                                .input = state.buffer != nullptr,
                                .sharding = stored_sharding(state)});
    step.use(slot);
  }
  if (written) step.write(slot);
  step.trace.wiring.push_back(slot);
  return slot;
}

// Whether a call gives the whole of its first tensor's storage contents that do not depend on it.
bool overwrites(const Signature& signature, const State& state) {
  const trace::Operator& op = *signature.op;
  const trace::Layout& layout = signature.tensors[0]->layout;
  return op.in_place && op.has(trace::kOverwrites) &&
         layout.numel() * layout.item_bytes() == state.bytes;
}

// The step that has to end before the host uses a storage, or null.
Step* in_the_way(const Steps& steps, const State& state, bool written) {
  Step& own = steps.own();
  // An error comes before any later read, and keeps later writes from happening.
  if (own.may_raise && state.buffer) return &own;
  return (written || state.is_pending) && !state.users.empty() ? state.users[0].first : nullptr;
}

// Makes what checks it can without running the step, and finds what a slot will hold if it can.
memory::Block preview(Step& step, int slot = -1) {
  const bool is_remote = runtime::backend_has_own_memory();
  // A remote step is previewed again at its end, for the indices that the host is to keep.
  trace::Trace copy = is_remote ? step.trace : trace::Trace();
  trace::Trace& trace = is_remote ? copy : step.trace;
  trace::Memory inputs = step.memory();
  trace::Preview preview(trace, inputs, is_remote, slot);
  step.may_raise = trace.may_raise();
  return slot < 0 || step.may_raise ? nullptr : preview.take(slot);
}

// Libraries read masks and positions in the middle of a step. To end it there would be to wait.
BufferRef read_ahead(Steps& steps, const State& state) {
  // Each goes through the whole step again.
  constexpr int kMostPreviews = 8;
  steps.settle([] { return nullptr; }, {Ending::HostRead});
  Step& step = steps.own();
  const int slot = state.is_pending ? step.slot_of(state) : -1;
  if ((slot < 0 && !step.may_raise) || ++step.previews > kMostPreviews) return nullptr;
  memory::Block contents = preview(step, slot);
  return contents ? std::make_shared<Buffer>(Residence{std::move(contents)}) : nullptr;
}

}  // namespace

bool record(const trace::SignatureRef& signature, const Tensors& tensors,
            std::span<const ir::Word> params, Small<c10::Storage, 3>& results) {
  static auto& recorded = metrics::counter("operators_recorded");
  const bool may_raise = signature->may_fail || !signature->requirements.empty();
  const Source* source = runtime::is_watched() ? runtime::ledger::reach_line()
                         : may_raise           ? host::source(false)
                                               : nullptr;
  Small<State*, 8> states;
  for (const at::TensorBase* tensor : tensors) states.push_back(&state_of(tensor->storage()));
  for (const trace::Layout& layout : signature->results) {
    if (layout.defined()) results.push_back(new_storage(layout.span_bytes()));
  }

  Steps steps;
  const auto rival = [&]() -> Step* {
    for (int i = 0; i < length(states); ++i) {
      if (Step* step = steps.rival(*states[i], signature->tensors[i]->written)) return step;
    }
    return nullptr;
  };
  steps.settle(rival, {Ending::Thread});
  for (int i = 0; i < length(states); ++i) {
    const Argument& argument = *signature->tensors[i];
    if (states[i]->error && (i > 0 || !overwrites(*signature, *states[i])))
      std::rethrow_exception(states[i]->error);
    if (states[i]->is_shared()) return false;
    const int64_t span = argument.layout.span_bytes();
    TORCH_CHECK(span == 0 || params[argument.param] * argument.layout.item_bytes() + span <=
                                 states[i]->bytes,
                signature->op->name, ": a tensor reaches beyond its storage of ", states[i]->bytes,
                " bytes");
  }
  bool checked = may_raise;
  for (const trace::Requirement& requirement : signature->requirements) {
    const State& state = *states[requirement.tensor];
    const Argument& argument = *signature->tensors[requirement.tensor];
    if (state.is_pending || !state.buffer) {
      checked = false;
    } else if (!is_met(requirement, argument.layout,
                       state.buffer->residence.fetch() +
                           params[argument.param] * argument.layout.item_bytes())) {
      return false;
    }
  }

  Step& step = steps.own();
  make_room(step, states, results.size(), params.size());
  trace::Trace& trace = step.trace;
  if (trace.nodes.empty()) step.start_ns = metrics::now_ns();
  trace.nodes.push_back({signature, length(trace.wiring), length(trace.params), source, checked});
  step.may_raise |= trace.nodes.back().may_raise();
  trace.params.insert(trace.params.end(), params.begin(), params.end());
  const bool differentiates = c10::GradMode::is_enabled();
  for (int i = 0; i < length(states); ++i) {
    states[i]->error = nullptr;
    trace::Slot& slot = trace.slots[wire(step, *states[i], signature->tensors[i]->written)];
    slot.changing |= differentiates && slot.input && tensors[i]->requires_grad();
  }
  for (const c10::Storage& storage : results) wire(step, state_of(storage), true);
  recorded.fetch_add(1, std::memory_order_relaxed);
  if (length(trace.nodes) >= settings::max_pending_ops.number() ||
      step.orphaned_bytes > settings::max_pending_bytes.number()) {
    steps.end_own({Ending::Bound});
  }
  return true;
}

void end(Ending ending, bool of_all_threads) {
  const host::AtWork at_work;
  Steps steps;
  // Only what is pending now, or threads that keep recording would never let it return.
  Small<Step*> others = steps.others(of_all_threads);
  const auto next = [&]() -> Step* {
    if (!steps.own().is_empty()) return &steps.own();
    while (!others.empty()) {
      if (Step* step = others.pop_back_val(); !step->is_empty()) return step;
    }
    return nullptr;
  };
  steps.settle(next, ending, false);
  steps.log_errors_of_the_gone();
}

void run(trace::Trace trace, std::vector<StateRef> states) {
  const host::AtWork at_work;
  Steps steps;
  Step& step = steps.own();
  const auto next = [&]() -> Step* {
    if (!step.is_empty()) return &step;
    for (int slot = 0; slot < length(states); ++slot) {
      if (!states[slot]) continue;
      const trace::Slot& info = trace.slots[slot];
      if (Step* rival = steps.rival(*states[slot], info.written || !info.input)) return rival;
    }
    return nullptr;
  };
  steps.settle(next, {Ending::Sync});
  for (int slot = 0; slot < length(states); ++slot) {
    if (!states[slot]) continue;
    if (trace.slots[slot].input && states[slot]->error) std::rethrow_exception(states[slot]->error);
  }
  for (int slot = 0; slot < length(states); ++slot) {
    if (!states[slot]) continue;
    State& state = *states[slot];
    trace::Slot& info = trace.slots[slot];
    if (!info.input && !state.is_shared()) state.buffer = nullptr;
    state.error = nullptr;
    info.bytes = state.bytes;
    info.input = state.buffer != nullptr;
    if (info.input) info.sharding = stored_sharding(state);
  }
  if (trace.nodes.empty()) return;
  step.trace = std::move(trace);
  step.states = std::move(states);
  const int64_t start_ns = step.start_ns = metrics::now_ns();
  try {
    // An argument may be a weight too, and then has two users.
    for (int slot = 0; slot < length(step.states); ++slot) {
      if (!step.states[slot]) continue;
      step.use(slot);
      if (step.trace.slots[slot].written) step.write(slot);
    }
    const auto draws = [](const trace::Trace::Node& node) { return node.signature->op->random; };
    if (replays_stay_pending && std::ranges::none_of(step.trace.nodes, draws)) {
      step.may_raise = step.trace.may_raise();
    } else {
      steps.end_own({Ending::Capture});
    }
  } catch (...) {
    if (step.start_ns != start_ns) throw;  // An observer has begun another.
    // If it has not run, it cannot stay pending: its draws would come out of turn.
    for (const StateRef& state : step.states) {
      if (state && !state->buffer) state->error = std::current_exception();
    }
    step.clear();
    throw;
  }
}

bool leave_short_steps_to_aten(bool on) { return std::exchange(aten_runs_short_steps, on); }

bool leave_replays_pending(bool on) { return std::exchange(replays_stay_pending, on); }

void resolve_checks() {
  const host::AtWork at_work;
  Steps steps;
  steps.settle([] { return nullptr; }, {Ending::Check});
  Step& step = steps.own();
  if (step.may_raise) preview(step);
  if (step.may_raise) steps.end_own({Ending::Check});
}

Small<BufferRef> acquire(std::span<const Use> uses, Ending ending) {
  if (Recording* recording = Recording::active()) recording->interrupt(ending);
  const host::AtWork at_work;
  Steps steps;
  if (ending.cause == Ending::HostRead && runtime::backend_has_own_memory() && uses.size() == 1 &&
      !uses[0].written) {
    if (BufferRef known = read_ahead(steps, *uses[0].state)) return {known};
  }
  const auto next = [&]() -> Step* {
    for (const Use& use : uses) {
      if (Step* step = in_the_way(steps, *use.state, use.written)) return step;
    }
    return nullptr;
  };
  steps.settle(next, ending);
  Small<BufferRef> buffers;
  for (const Use& use : uses) {
    State& state = *use.state;
    if (state.error && !use.overwritten) std::rethrow_exception(state.error);
    BufferRef buffer = state.buffer
                           ? state.buffer
                           : std::make_shared<Buffer>(Residence{memory::block(state.bytes)});
    state.error = nullptr;
    if (state.users.empty()) state.buffer = buffer;
    // Even what is to be overwritten is fetched, since the write may yet raise.
    if (!use.anywhere) buffer->residence.fetch();
    if (use.written && !use.anywhere) buffer->residence.forget_remote();
    if (use.written) buffer->derived.clear();
    if (use.written) ++state.writes;
    buffers.push_back(std::move(buffer));
  }
  return buffers;
}

void share(State& state, c10::Storage memory) {
  if (Recording* recording = Recording::active()) recording->interrupt({Ending::HostWrite});
  const host::AtWork at_work;
  Steps steps;
  const auto next = [&] {
    return steps.own().may_raise ? &steps.own() : in_the_way(steps, state, true);
  };
  steps.settle(next, {Ending::HostWrite});
  if (state.error) std::rethrow_exception(state.error);
  if (state.is_shared()) return;
  if (state.buffer && state.bytes > 0)
    std::memcpy(memory.mutable_data(), state.buffer->residence.fetch(), state.bytes);
  state.buffer = std::make_shared<Buffer>(std::move(memory));
  ++state.writes;
}

c10::Storage shared_memory(const State& state) {
  const std::scoped_lock lock(host::storage_mutex());
  return state.buffer ? state.buffer->shared : c10::Storage();
}

bool shard(State& state, const ir::Sharding* sharding) {
  const host::AtWork at_work;
  const std::scoped_lock lock(host::storage_mutex());
  TORCH_CHECK_VALUE(!state.is_shared(), "a tensor in shared memory cannot be sharded");
  if (state.users.empty() && state.buffer && state.buffer->residence.on_host) {
    array_of(state.buffer->residence, xla::ArrayType::of(*sharding, true));
    if (state.buffer.use_count() == 1) state.buffer->residence.leave_host();
  } else if (state.is_pending || (state.buffer && stored_sharding(state) != sharding)) {
    return false;
  }
  state.sharding = sharding;
  return true;
}

const ir::Sharding* stored_sharding(const State& state) {
  if (!state.buffer || state.buffer->residence.on_host) return state.sharding;
  return xla::sharding_of(state.buffer->residence, state.sharding);
}

bool is_involved(const State& state) {
  const Steps steps;
  return !state.users.empty() || (steps.own().may_raise && state.buffer != nullptr);
}

bool has_contents(const State& state) {
  const std::scoped_lock lock(host::storage_mutex());
  return state.buffer != nullptr || state.error || state.is_pending;
}

bool is_pending(const State& state) {
  const std::scoped_lock lock(host::storage_mutex());
  return state.is_pending;
}

trace::Trace pending_trace(std::span<State* const> states) {
  const Steps steps;
  const auto waiting = std::ranges::find_if(states, &State::is_pending);
  if (!states.empty() && waiting == states.end()) return {};
  const Step& step = states.empty() ? steps.own() : *(*waiting)->users[0].first;
  if (step.is_running) return {};
  const std::unordered_set<State*> wanted(states.begin(), states.end());
  trace::Trace trace = step.trace;
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    State* state = step.states[slot].get();
    trace.slots[slot].live =
        states.empty() ? state != nullptr && state->alive : wanted.contains(state);
  }
  return trace;
}

}  // namespace lazuli::device::step
