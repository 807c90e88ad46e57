// The pending step: the one trace that all threads record into, and what ends it.
#include "device/step.h"

#include <c10/core/GradMode.h>
#include <llvm/ADT/DenseSet.h>

#include <cstring>
#include <unordered_set>

#include "base/settings.h"
#include "device/capture.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/execute.h"
#include "runtime/inputs.h"
#include "runtime/ledger.h"
#include "trace/invoke.h"

namespace lazuli::device::step {
namespace {

using trace::Argument;
using trace::Signature;

// Sampling and stopping a sequence take a few dozen operators, and the smallest model hundreds.
constexpr int kShortStep = 128;
thread_local bool aten_runs_short_steps = false;

class Step {
 public:
  host::OuterMutex mutex;
  trace::Trace trace;
  std::vector<StateRef> states;  // By slot. A captured call has none for its temporaries.
  std::vector<int> unchecked;    // Nodes that may yet raise.
  int64_t start_ns = 0;

  [[nodiscard]] bool is_pending(const State& state) const {
    return state.slot >= 0 && trace.slots[state.slot].written;
  }

  // Growing comes first, so that a call is recorded whole or not at all.
  void make_room(size_t slots, size_t params) {
    const auto grow = [](auto& items, size_t more) {
      if (items.capacity() - items.size() < more) items.reserve(2 * items.size() + more);
    };
    grow(trace.nodes, 1);
    grow(unchecked, 1);
    grow(trace.params, params);
    grow(trace.wiring, slots);
    grow(trace.slots, slots);
    grow(states, slots);
  }

  int slot_of(State& state) {
    if (state.slot < 0) {
      state.slot = length(states);
      state.held_by_step = state.buffer != nullptr;
      states.push_back(StateRef::reclaim_copy(&state));
      trace.slots.push_back({.bytes = state.bytes, .input = state.buffer != nullptr});
    }
    return state.slot;
  }

  [[nodiscard]] trace::Memory memory() const {
    trace::Memory memory(states.size());
    for (int slot = 0; slot < length(states); ++slot) {
      if (!states[slot]) continue;
      const BufferRef& buffer = states[slot]->buffer;
      if (!buffer) continue;
      if (buffer->shared) {
        memory.buffers[slot].data = buffer->residence.block.get();
        continue;
      }
      memory.buffers[slot] = {nullptr, &buffer->derived, 0, &buffer->residence,
                              buffer.use_count() == 1};
    }
    return memory;
  }

  // Runs the trace, and unlocks before it reports anything.
  void end(std::unique_lock<host::OuterMutex>& lock, Ending ending) {
    static auto& time = metrics::timer("trace");
    if (trace.nodes.empty()) {
      lock.unlock();
      return;
    }
    time.add(metrics::now_ns() - start_ns);
    // Whatever throws before the run leaves the step pending. After it nothing may, until the step
    // is cleared: it would run again, on inputs that it has overwritten.
    std::vector<BufferRef> fresh(states.size());
    for (int slot = 0; slot < length(states); ++slot) {
      trace::Slot& info = trace.slots[slot];
      info.live = states[slot] && states[slot]->alive;
      if (info.is_output() && !info.input) fresh[slot] = std::make_shared<Buffer>();
    }
    trace::Memory results = memory();
    runtime::CompiledRef compiled;
    runtime::Outcome outcome;
    {
      const runtime::FittedInputs fitted(trace, results);
      const bool is_short = aten_runs_short_steps && length(trace.nodes) <= kShortStep;
      compiled = is_short ? runtime::find_if_compiled(trace) : runtime::find_or_compile(trace);
      outcome = runtime::execute(trace, compiled, results, ending);
    }
    keep(results, fresh, outcome.failure, compiled->has_own_memory());
    lock.unlock();
    runtime::conclude(std::move(outcome));
    runtime::report_defect(*compiled);
  }

  void clear() noexcept {
    states.clear();
    unchecked.clear();
    trace.nodes.clear();
    trace.wiring.clear();
    trace.params.clear();
    trace.slots.clear();
    orphaned_bytes = 0;
  }

 private:
  void keep(trace::Memory& results, std::span<BufferRef> fresh,
            const std::optional<trace::Failure>& failure, bool was_remote) noexcept {
    // Slots are numbered as they are first used, so those made by or after a failure come last.
    int made_in_time = failure ? 0 : length(states);
    for (int node = 0; failure && node < failure->node; ++node) {
      for (const int slot : trace.slots_of(node)) made_in_time = std::max(made_in_time, slot + 1);
    }
    for (int slot = 0; slot < length(states); ++slot) {
      if (!states[slot]) continue;
      State& state = *states[slot];
      state.slot = -1;
      state.held_by_step = false;
      if (was_remote && state.buffer.use_count() == 1) state.buffer->residence.leave_host();
      if (trace.slots[slot].written) ++state.writes;
      if (!fresh[slot]) continue;
      if (failure && slot >= made_in_time) {
        state.error = failure->error;
      } else if (results.made[slot].has_contents()) {
        state.buffer = std::move(fresh[slot]);
        state.buffer->residence = std::move(results.made[slot]);
      }
    }
    clear();
  }
};

Step& pending() {
  static auto* const instance = new Step;
  return *instance;
}

// Whether a call gives the whole of its first tensor's storage contents that do not depend on it.
bool overwrites(const Signature& signature, const State& state) {
  const trace::Operator& op = *signature.op;
  const trace::Layout& layout = signature.tensors[0]->layout;
  return op.in_place && op.has(trace::kOverwrites) &&
         layout.numel() * layout.item_bytes() == state.bytes;
}

}  // namespace

bool record(const trace::SignatureRef& signature, const Tensors& tensors,
            std::span<const ir::Word> params, Small<c10::Storage, 3>& results) {
  static auto& recorded = metrics::counter("operators_recorded");
  bool unchecked = signature->may_fail;
  const Source* source = runtime::is_watched() ? runtime::ledger::reach_line()
                         : unchecked || !signature->requirements.empty() ? host::source(false)
                                                                         : nullptr;
  Small<State*, 8> states;
  for (const at::TensorBase* tensor : tensors) states.push_back(&state_of(tensor->storage()));
  for (const trace::Layout& layout : signature->results) {
    if (layout.defined()) results.push_back(new_storage(layout.span_bytes()));
  }

  Step& step = pending();
  std::unique_lock lock(step.mutex);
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
  for (const trace::Requirement& requirement : signature->requirements) {
    const State& state = *states[requirement.tensor];
    const Argument& argument = *signature->tensors[requirement.tensor];
    if (step.is_pending(state) || !state.buffer) {
      unchecked = true;
    } else if (!is_met(requirement, argument.layout,
                       state.buffer->residence.fetch() +
                           params[argument.param] * argument.layout.item_bytes())) {
      return false;
    }
  }

  step.make_room(states.size() + results.size(), params.size());
  trace::Trace& trace = step.trace;
  if (trace.nodes.empty()) step.start_ns = metrics::now_ns();
  if (unchecked) step.unchecked.push_back(length(trace.nodes));
  trace.nodes.push_back({signature, length(trace.wiring), length(trace.params), source});
  trace.params.insert(trace.params.end(), params.begin(), params.end());
  const bool differentiates = c10::GradMode::is_enabled();
  for (int i = 0; i < length(states); ++i) {
    states[i]->error = nullptr;
    trace.wiring.push_back(step.slot_of(*states[i]));
    trace::Slot& slot = trace.slots[trace.wiring.back()];
    slot.written |= signature->tensors[i]->written;
    slot.changing |= differentiates && slot.input && tensors[i]->requires_grad();
  }
  for (const c10::Storage& storage : results) {
    trace.wiring.push_back(step.slot_of(state_of(storage)));
    trace.slots.back().written = true;
  }
  recorded.fetch_add(1, std::memory_order_relaxed);
  if (length(trace.nodes) >= settings::max_pending_ops.number() ||
      orphaned_bytes > settings::max_pending_bytes.number()) {
    step.end(lock, {Ending::Bound});
  }
  return true;
}

void end(Ending ending) {
  const host::AtWork at_work;
  std::unique_lock lock(pending().mutex);
  pending().end(lock, ending);
}

void run(trace::Trace trace, std::vector<StateRef> states) {
  const host::AtWork at_work;
  Step& step = pending();
  std::unique_lock lock(step.mutex);
  while (!step.trace.nodes.empty()) {
    step.end(lock, {Ending::Sync});
    lock.lock();
  }
  for (int slot = 0; slot < length(states); ++slot) {
    if (states[slot] && trace.slots[slot].input && states[slot]->error)
      std::rethrow_exception(states[slot]->error);
  }
  // An argument may be a weight too. No back end takes over a buffer that has another reference.
  Small<BufferRef> on_two_slots;
  llvm::SmallDenseSet<const State*, 16> seen;
  for (int slot = 0; slot < length(states); ++slot) {
    if (!states[slot]) continue;
    State& state = *states[slot];
    if (trace.slots[slot].input && !seen.insert(&state).second)
      on_two_slots.push_back(state.buffer);
    trace::Slot& info = trace.slots[slot];
    if (!info.input && !state.is_shared()) state.buffer = nullptr;
    state.error = nullptr;
    info.bytes = state.bytes;
    info.input = state.buffer != nullptr;
  }
  if (trace.nodes.empty()) return;
  step.trace = std::move(trace);
  step.states = std::move(states);
  step.start_ns = metrics::now_ns();
  try {
    step.end(lock, {Ending::Capture});
  } catch (...) {
    if (!lock.owns_lock()) throw;
    // It has not run, and cannot stay pending: its draws would come out of turn.
    for (const StateRef& state : step.states) {
      if (state && !state->buffer) state->error = std::current_exception();
    }
    step.clear();
    throw;
  }
}

bool leave_short_steps_to_aten(bool on) { return std::exchange(aten_runs_short_steps, on); }

void resolve_checks() {
  const host::AtWork at_work;
  Step& step = pending();
  std::unique_lock lock(step.mutex);
  if (step.unchecked.empty()) return;
  trace::Memory memory = step.memory();
  if (requirements_hold(step.trace, step.unchecked, memory)) {
    step.unchecked.clear();
  } else {
    step.end(lock, {Ending::Check});
  }
}

Small<BufferRef> acquire(std::span<const Use> uses, Ending ending) {
  if (Recording* recording = Recording::active()) recording->interrupt(ending);
  const host::AtWork at_work;
  Step& step = pending();
  std::unique_lock lock(step.mutex);
  const auto must_wait = [&](const Use& use) {
    if (use.written ? use.state->slot >= 0 : step.is_pending(*use.state)) return true;
    // An error comes before any later read, and keeps later writes from happening.
    return !step.unchecked.empty() && use.state->buffer != nullptr;
  };
  while (std::ranges::any_of(uses, must_wait)) {
    step.end(lock, ending);
    lock.lock();
  }
  Small<BufferRef> buffers;
  for (const Use& use : uses) {
    State& state = *use.state;
    if (state.error && !use.overwritten) std::rethrow_exception(state.error);
    BufferRef buffer = state.buffer
                           ? state.buffer
                           : std::make_shared<Buffer>(Residence{memory::block(state.bytes)});
    state.error = nullptr;
    if (state.slot < 0) state.buffer = buffer;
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
  Step& step = pending();
  std::unique_lock lock(step.mutex);
  while (state.slot >= 0 || !step.unchecked.empty()) {
    step.end(lock, {Ending::HostWrite});
    lock.lock();
  }
  if (state.error) std::rethrow_exception(state.error);
  if (state.is_shared()) return;
  if (state.buffer && state.bytes > 0)
    std::memcpy(memory.mutable_data(), state.buffer->residence.fetch(), state.bytes);
  state.buffer = std::make_shared<Buffer>(std::move(memory));
  ++state.writes;
}

c10::Storage shared_memory(const State& state) {
  const std::scoped_lock lock(pending().mutex);
  return state.buffer ? state.buffer->shared : c10::Storage();
}

void exclusively(llvm::function_ref<void()> work) {
  const std::scoped_lock lock(pending().mutex);
  work();
}

bool is_involved(const State& state) {
  const std::scoped_lock lock(pending().mutex);
  return state.slot >= 0 || (!pending().unchecked.empty() && state.buffer != nullptr);
}

bool has_contents(const State& state) {
  const std::scoped_lock lock(pending().mutex);
  return state.buffer != nullptr || state.error || pending().is_pending(state);
}

bool is_pending(const State& state) {
  const std::scoped_lock lock(pending().mutex);
  return pending().is_pending(state);
}

trace::Trace pending_trace(std::span<State* const> states) {
  Step& step = pending();
  const std::scoped_lock lock(step.mutex);
  if (!states.empty() &&
      std::ranges::none_of(states, [&](State* state) { return step.is_pending(*state); }))
    return {};
  const std::unordered_set<State*> wanted(states.begin(), states.end());
  trace::Trace trace = step.trace;
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    State* state = step.states[slot].get();
    trace.slots[slot].live = states.empty() ? state->alive.load() : wanted.contains(state);
  }
  return trace;
}

}  // namespace lazuli::device::step
