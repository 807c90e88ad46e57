#include "device/pending.h"

#include <c10/util/ScopeExit.h>

#include <deque>

#include "observe/metrics.h"
#include "runtime/inputs.h"
#include "xla/arrays.h"

namespace lazuli::device {
namespace {

using runtime::Ending;

// Sampling and stopping a sequence take a few dozen operators, and the smallest model hundreds.
constexpr int kShortStep = 128;

// A step is never freed, since storages point to it. The next thread takes it over.
std::deque<Step>& all_steps() {
  static auto* const steps = new std::deque<Step>;
  return *steps;
}

thread_local Step* own_step = nullptr;
thread_local bool runs_a_step = false;
// A thread that would otherwise never find the steps settled keeps the others from recording.
std::atomic<bool> is_closed_to_others = false;

// A few numbers made from nothing, such as the 1 that starts a backward pass, are quicker to upload
// than to run a program for.
bool is_a_remote_seed(const trace::Trace& trace) {
  constexpr int64_t kMostBytes = 64;
  const auto is_tiny = [](const trace::Slot& slot) {
    return !slot.input && slot.bytes <= kMostBytes;
  };
  return runtime::backend_has_own_memory() && trace.nodes.size() == 1 &&
         std::ranges::all_of(trace.slots, is_tiny);
}

bool has_lost_its_use(const Step& step) {
  for (int slot = 0; slot < length(step.states); ++slot) {
    const StateRef& state = step.states[slot];
    if (step.trace.slots[slot].written && state && state->alive) return false;
  }
  return true;
}

// After a fork, and at its own end, Python says farewell for other threads too.
void give_up(void* step) {
  if (step != nullptr && step == own_step) std::exchange(own_step, nullptr)->has_thread = false;
}

Step& adopt_a_step() {
  struct Farewell {
    ~Farewell() { give_up(own_step); }
  };
  Step* found = nullptr;
  for (Step& step : all_steps()) {
    if (step.has_thread || step.is_running || step.error) continue;
    if (has_lost_its_use(step)) step.clear();
    if (step.is_empty()) found = &step;
  }
  own_step = found != nullptr ? found : &all_steps().emplace_back();
  own_step->has_thread = true;
  thread_local const Farewell farewell;
  host::at_thread_end(&give_up, own_step);
  return *own_step;
}

void keep_results(Step& step, trace::Memory& results, std::span<BufferRef> fresh,
                  const std::optional<trace::Failure>& failure, bool was_remote) noexcept {
  // Slots are numbered as they are first used, so those made by or after a failure come last.
  int made_in_time = failure ? 0 : length(step.states);
  for (int node = 0; failure && node < failure->node; ++node) {
    for (const int slot : step.trace.slots_of(node))
      made_in_time = std::max(made_in_time, slot + 1);
  }
  for (int slot = 0; slot < length(step.states); ++slot) {
    if (!step.states[slot]) continue;
    State& state = *step.states[slot];
    if (was_remote && state.is_private()) state.buffer->residence.leave_host();
    if (step.trace.slots[slot].written) ++state.writes;
    if (fresh[slot] && failure && slot >= made_in_time) {
      state.error = failure->error;
    } else if (fresh[slot] && results.made[slot].has_contents()) {
      state.buffer = std::move(fresh[slot]);
      state.buffer->residence = std::move(results.made[slot]);
    }
    if (was_remote && state.buffer && step.trace.slots[slot].written)
      state.sharding = xla::sharding_of(state.buffer->residence, state.sharding);
  }
  step.clear();
}

}  // namespace

int Step::slot_of(const State& state) const {
  for (const auto& [user, slot] : state.users) {
    if (user == this) return slot;
  }
  return -1;
}

void Step::use(int slot) {
  State& state = *states[slot];
  state.users.emplace_back(this, slot);
  if (state.buffer) state.held_by.store(&orphaned_bytes, std::memory_order_relaxed);
}

void Step::write(int slot) {
  trace.slots[slot].written = true;
  states[slot]->is_pending = true;
}

trace::Memory Step::memory() const {
  trace::Memory memory(states.size());
  for (int slot = 0; slot < length(states); ++slot) {
    const State* state = states[slot].get();
    if (state == nullptr || !state->buffer) continue;
    Buffer& buffer = *state->buffer;
    if (buffer.shared) {
      memory.buffers[slot].data = buffer.residence.block.get();
    } else {
      memory.buffers[slot] = {nullptr, &buffer.derived, 0, &buffer.residence, state};
    }
  }
  return memory;
}

void Step::clear() noexcept {
  for (const StateRef& state : states) {
    if (!state) continue;
    llvm::erase_if(state->users, [&](const auto& user) { return user.first == this; });
    state->is_pending = false;
    state->held_by.store(state->users.empty() ? nullptr : &state->users[0].first->orphaned_bytes,
                         std::memory_order_relaxed);
  }
  states.clear();
  may_raise = false;
  previews = 0;
  trace.nodes.clear();
  trace.wiring.clear();
  trace.params.clear();
  trace.slots.clear();
  orphaned_bytes = 0;
}

Steps::Steps() : lock_(host::storage_mutex()), own_(own_step) {
  if (runs_a_step) host::OuterMutex::refuse_reentry();
  if (own_ == nullptr) own_ = &adopt_a_step();
}

Steps::~Steps() { let_others_in(); }

void Steps::let_others_in() {
  if (!std::exchange(keeps_others_out_, false)) return;
  is_closed_to_others = false;
  is_closed_to_others.notify_all();
}

Step* Steps::rival(const State& state, bool written) const {
  if (!written && !state.is_pending) return nullptr;
  for (const auto& [user, slot] : state.users) {
    if (user != own_) return user;
  }
  return nullptr;
}

Small<Step*> Steps::others(bool all) const {
  Small<Step*> found;
  for (Step& step : all_steps()) {
    if (&step != own_ && (all || !step.has_thread) && !step.is_empty()) found.push_back(&step);
  }
  return found;
}

void Steps::log_errors_of_the_gone() {
  const auto holds_one = [](const Step& step) { return step.error && !step.has_thread; };
  const auto found = std::ranges::find_if(all_steps(), holds_one);
  if (found == all_steps().end()) return;
  try {
    std::rethrow_exception(std::exchange(found->error, nullptr));
  } catch (const std::exception& error) {
    let_others_in();
    lock_.unlock();
    const auto come_back = c10::make_scope_exit([&] { lock_.lock(); });
    const auto* of_torch = dynamic_cast<const c10::Error*>(&error);
    host::warn(
        str("a thread has ended without reading the result of an operator that raised, and its "
            "later work is not done: ",
            of_torch != nullptr ? of_torch->what_without_backtrace() : error.what()));
  }
  log_errors_of_the_gone();
}

void Steps::wait_while(const std::atomic<bool>& flag) {
  lock_.unlock();
  host::without_gil([&] { flag.wait(true); });
  lock_.lock();
}

void Steps::settle(llvm::function_ref<Step*()> next, Ending ending, bool is_needed) {
  // A writer of a weight may have to end a step of each reader, who meanwhile start new ones.
  constexpr int kPatience = 2;
  for (int rivals = 0;;) {
    if (own_->is_running) {
      wait_while(own_->is_running);
    } else if (is_closed_to_others && !keeps_others_out_) {
      wait_while(is_closed_to_others);
    } else if (own_->error) {
      std::rethrow_exception(std::exchange(own_->error, nullptr));
    } else if (Step* step = next()) {
      if (step != own_ && ++rivals > kPatience) is_closed_to_others = keeps_others_out_ = true;
      end(*step, step == own_ ? ending : Ending{Ending::Thread});
      // Its own thread will never hear of it, and this one needs what it has failed to write.
      if (step->error && !step->has_thread && is_needed)
        std::rethrow_exception(std::exchange(step->error, nullptr));
    } else {
      return;
    }
  }
}

void Steps::end(Step& step, Ending ending) {
  static auto& time = metrics::timer("trace");
  if (step.is_running) return wait_while(step.is_running);
  time.add(metrics::now_ns() - step.start_ns);
  // Whatever throws before the run leaves the step pending. After it nothing may, until the step
  // is cleared: it would run again, on inputs that it has overwritten.
  trace::Trace& trace = step.trace;
  std::vector<BufferRef> fresh(step.states.size());
  for (int slot = 0; slot < length(step.states); ++slot) {
    trace::Slot& info = trace.slots[slot];
    const StateRef& state = step.states[slot];
    info.live = state && (state->alive || state->users.size() > 1);
    if (info.is_output() && !info.input) fresh[slot] = std::make_shared<Buffer>();
  }
  trace::Memory results = step.memory();
  runtime::CompiledRef compiled;
  runtime::Outcome outcome;
  {
    const runtime::FittedInputs fitted(trace, results);
    step.is_running = runs_a_step = true;
    lock_.unlock();
    const auto come_back = c10::make_scope_exit([&] {
      lock_.lock();
      step.is_running = runs_a_step = false;
      step.is_running.notify_all();
    });
    const bool is_short = (aten_runs_short_steps && length(trace.nodes) <= kShortStep &&
                           ending.cause != Ending::Collective) ||
                          (ending.cause == Ending::CompileInput && is_a_remote_seed(trace));
    compiled = is_short ? runtime::find_if_compiled(trace) : runtime::find_or_compile(trace);
    outcome = runtime::execute(trace, compiled, results, ending);
  }
  keep_results(step, results, fresh, outcome.failure, compiled->has_own_memory());
  if (outcome.failure && &step != own_)
    step.error = std::exchange(outcome.failure, std::nullopt)->error;
  if (!outcome.event && !outcome.failure && compiled->defect.empty()) return;
  // Observers run Python, which may wait for a thread that is kept out.
  let_others_in();
  lock_.unlock();
  const auto come_back = c10::make_scope_exit([&] { lock_.lock(); });
  runtime::conclude(std::move(outcome));
  runtime::report_defect(*compiled);
}

}  // namespace lazuli::device
