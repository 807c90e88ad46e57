#include "device/step.h"

#include <c10/core/GradMode.h>
#include <pthread.h>

#include <unordered_set>

#include "base/settings.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/execute.h"
#include "trace/invoke.h"

namespace lazuli::device::step {
namespace {

using trace::Argument;
using trace::Signature;

class Step {
 public:
  host::OuterMutex mutex;
  trace::Trace trace;
  std::vector<c10::intrusive_ptr<State>> states;  // By slot.
  std::vector<int> unchecked;                     // Nodes that may yet raise.
  int64_t start_ns = 0;

  [[nodiscard]] bool is_pending(const State& state) const {
    return state.slot >= 0 && trace.slots[state.slot].written;
  }

  int slot_of(State& state) {
    if (state.slot < 0) {
      state.slot = length(states);
      state.held_by_step = state.buffer != nullptr;
      states.push_back(c10::intrusive_ptr<State>::reclaim_copy(&state));
      trace.slots.push_back({.bytes = state.bytes, .input = state.buffer != nullptr});
    }
    return state.slot;
  }

  [[nodiscard]] trace::Memory memory() const {
    trace::Memory memory(states.size());
    for (int slot = 0; slot < length(states); ++slot) {
      const BufferRef& buffer = states[slot]->buffer;
      if (buffer)
        memory.buffers[slot] = {buffer->block.get(), &buffer->derived, 0, &buffer->residence};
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
    for (int slot = 0; slot < length(states); ++slot) trace.slots[slot].live = states[slot]->alive;
    mark_donations();
    const runtime::CompiledRef compiled = runtime::find_or_compile(trace);
    trace::Memory results = memory();
    runtime::Outcome outcome = runtime::execute(trace, compiled, results, ending);
    keep(results, outcome.failure);
    lock.unlock();
    runtime::conclude(std::move(outcome));
    runtime::report_defect(*compiled);
  }

 private:
  // The marks are part of the trace's key, so they go only where an output could use the memory.
  void mark_donations() {
    const bool donates = settings::backend.number() == settings::kXla;
    std::unordered_set<int64_t> wanted;
    for (const trace::Slot& slot : trace.slots) {
      if (donates && slot.is_output() && !slot.input) wanted.insert(slot.bytes);
    }
    for (trace::Slot& slot : trace.slots) {
      slot.donated = donates && slot.input && !slot.live && wanted.contains(slot.bytes);
    }
  }

  void keep(trace::Memory& results, const std::optional<trace::Failure>& failure) {
    // Slots are numbered as they are first used, so those made by or after a failure come last.
    int made_in_time = failure ? 0 : length(states);
    for (int node = 0; failure && node < failure->node; ++node) {
      for (const int slot : trace.slots_of(node)) made_in_time = std::max(made_in_time, slot + 1);
    }
    for (int slot = 0; slot < length(states); ++slot) {
      State& state = *states[slot];
      state.slot = -1;
      state.held_by_step = false;
      if (!trace.slots[slot].is_output() || trace.slots[slot].input) continue;
      if (failure && slot >= made_in_time) {
        state.error = failure->error;
      } else if (results.made[slot]) {
        state.buffer =
            std::make_shared<Buffer>(std::move(results.made[slot]), results.residence_of(slot));
      }
    }
    states.clear();
    unchecked.clear();
    trace.nodes.clear();
    trace.wiring.clear();
    trace.params.clear();
    trace.slots.clear();
    orphaned_bytes = 0;
  }
};

Step& pending() {
  static Step* const instance = [] {
    // jaxlib may start a process while this thread has the lock.
    static thread_local bool locked = false;
    const auto lock = [] {
      locked = !pending().mutex.is_mine();
      if (locked) pending().mutex.lock();
    };
    const auto unlock = [] {
      if (locked) pending().mutex.unlock();
    };
    pthread_atfork(lock, unlock, unlock);
    return new Step;
  }();
  return *instance;
}

// Whether a call gives the whole of its first tensor's storage contents that do not depend on it.
bool overwrites(const Signature& signature, const State& state) {
  const trace::Operator& op = *signature.op;
  const trace::Layout& layout = signature.tensors[0]->layout;
  return op.in_place && (op.family == "zero" || op.family == "fill" || op.family == "copy") &&
         layout.numel() * layout.item_bytes() == state.bytes;
}

}  // namespace

Outcome record(const trace::SignatureRef& signature, const Tensors& tensors,
               std::span<const ir::Word> params, Small<c10::Storage, 3>& results) {
  static auto& recorded = metrics::counter("operators_recorded");
  bool unchecked = signature->may_fail;
  const bool watched = runtime::is_watched();
  const Source* source =
      watched || unchecked || !signature->requirements.empty() ? host::source(watched) : nullptr;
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
                       state.buffer->on_host() +
                           params[argument.param] * argument.layout.item_bytes())) {
      return Outcome::WouldRaise;
    }
  }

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
  return Outcome::Recorded;
}

void end(Ending ending) {
  std::unique_lock lock(pending().mutex);
  pending().end(lock, ending);
}

void resolve_checks() {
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
    state.error = nullptr;
    BufferRef buffer =
        state.buffer ? state.buffer : std::make_shared<Buffer>(memory::block(state.bytes));
    if (state.slot < 0) state.buffer = buffer;
    // Even what is to be overwritten is fetched, since the write may yet raise.
    if (!use.anywhere) buffer->on_host();
    if (use.written && !use.anywhere) buffer->residence.forget_remote();
    if (use.written) buffer->derived.clear();
    buffers.push_back(std::move(buffer));
  }
  return buffers;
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
  trace::Trace trace = step.trace;
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    State* state = step.states[slot].get();
    trace.slots[slot].live = states.empty() ? state->alive.load() : contains(states, state);
  }
  return trace;
}

}  // namespace lazuli::device::step
