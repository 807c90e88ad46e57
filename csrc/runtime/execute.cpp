// Runs a compiled trace, and replays it in ATen if that fails before its first write.
#include "runtime/execute.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include "base/error.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/ledger.h"
#include "runtime/routes.h"
#include "xla/client.h"

namespace lazuli::runtime {
namespace {

// For whatever runs the trace in host memory.
void bring_to_host(trace::Memory& memory, const ir::Executable* reader = nullptr) {
  for (int slot = 0; slot < length(memory.buffers); ++slot) {
    ir::InputBuffer& buffer = memory.buffers[slot];
    if (buffer.residence == nullptr || (reader != nullptr && reader->may_take_over(slot))) continue;
    buffer.data = buffer.reclaim();
  }
}

int64_t bytes_in_use() { return static_cast<int64_t>(memory::usage().in_use); }

// Notes the kernels' times and memory in `watched`, if that is given.
bool run_generated(const trace::Trace& trace, const Compiled& compiled, trace::Memory& memory,
                   Event* watched) {
  const int64_t bytes_before = watched != nullptr ? bytes_in_use() : 0;
  const bool is_remote = compiled.has_own_memory();
  if (!is_remote) bring_to_host(memory, compiled.executable.get());
  Small<char*, 16> outputs;
  Small<Residence*, 0> residences;
  for (const int slot : compiled.output_slots) {
    const trace::Slot& info = trace.slots[slot];
    if (!info.input && !is_remote) memory.make(slot, info.bytes);
    outputs.push_back(memory.buffers[slot].data);
    if (is_remote)
      residences.push_back(info.input ? memory.buffers[slot].residence : &memory.made[slot]);
  }
  std::span<const ir::Word> params = trace.params;
  std::vector<ir::Word> extended;
  if (!compiled.assumptions.digits.empty()) {
    extended = trace.params;
    compiled.assumptions.append_digits(extended);
    params = extended;
  }
  const int threads = at::in_parallel_region() ? 1 : at::get_num_threads();
  ir::Invocation invocation{memory.buffers, outputs, params, threads, residences};
  const auto observe = [&](int kernel, llvm::function_ref<void()> run) {
    RECORD_USER_SCOPE("lazuli::" + compiled.executable->kernels()[kernel].name);
    // A run takes all its memory before its first kernel.
    if (watched != nullptr && kernel == 0) watched->bytes_taken = bytes_in_use() - bytes_before;
    const int64_t start = metrics::now_ns();
    run();
    if (watched == nullptr) return;
    // A kernel may run again and again in a For, or never in an If.
    watched->kernel_ns.resize(std::max(length(watched->kernel_ns), kernel + 1));
    watched->kernel_ns[kernel] += metrics::now_ns() - start;
  };
  if (watched != nullptr) watched->kernel_ns.reserve(compiled.executable->kernels().size());
  if (watched != nullptr || at::hasCallbacks()) invocation.around_kernel = observe;
  return compiled.executable->run(invocation);
}

// Where the default generator stood.
class Draws {
 public:
  Draws() {
    const std::scoped_lock lock(generator_.mutex());
    state_ = generator_.get_state();
  }
  void take_back() {
    const std::scoped_lock lock(generator_.mutex());
    generator_.set_state(state_);
  }

 private:
  at::Generator generator_ = at::detail::getDefaultCPUGenerator();
  at::Tensor state_;
};

// Returns false, with everything as it was, if a check or a call failed or memory ran out. The
// replay needs less at a time, and finds the operator that raises.
bool attempt(const trace::Trace& trace, const Compiled& compiled, trace::Memory& memory,
             Event* watched) {
  if (!compiled.executable) return false;
  std::optional<Draws> draws;
  if (compiled.draws) draws.emplace();
  try {
    if (run_generated(trace, compiled, memory, watched)) return true;
  } catch (const OutOfMemory&) {     // NOLINT(bugprone-empty-catch): the same as a failed check.
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }
  for (const int slot : compiled.output_slots) {
    if (trace.slots[slot].input) continue;
    memory.made[slot] = {};
    memory.buffers[slot] = {};
  }
  if (draws) draws->take_back();
  return false;
}

}  // namespace

Outcome execute(const trace::Trace& trace, const CompiledRef& compiled, trace::Memory& memory,
                Ending ending) {
  static auto& executions = metrics::counter("executions");
  static auto& replays = metrics::counter("replays");
  static auto& uncompiled_steps = metrics::counter("uncompiled_steps");
  static auto& time = metrics::timer("execute");
  RECORD_USER_SCOPE("lazuli::execute");
  Outcome outcome;
  const bool watched = is_watched();
  const bool first_run = compiled->unreported && compiled->unreported.exchange(false);
  const int64_t entered_ns = watched ? metrics::now_ns() : 0;
  if (watched || first_run) {
    auto snapshot = std::make_shared<Snapshot>(
        Snapshot{trace, compiled->varying, compiled->assumptions.fixed, compiled->settings});
    outcome.event = {ending, nullptr, std::move(snapshot), compiled, first_run};
  }

  const metrics::Stopwatch stopwatch(time);
  ++executions;
  if (!attempt(trace, *compiled, memory, watched ? &*outcome.event : nullptr)) {
    if (outcome.event) outcome.event->was_replayed = true;
    ++(compiled == uncompiled() ? uncompiled_steps : replays);
    bring_to_host(memory);
    outcome.failure = replay(trace, memory);
  }
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    Derived* derived = memory.buffers[slot].derived;
    if (derived != nullptr && trace.slots[slot].written) derived->clear();
  }
  if (outcome.event) {
    outcome.event->start_ns = stopwatch.start_ns;
    outcome.event->run_ns = stopwatch.elapsed();
  }
  if (watched) ledger::skip(metrics::now_ns() - entered_ns);
  return outcome;
}

void conclude(Outcome outcome) {
  if (outcome.event) {
    outcome.event->source = is_watched() ? ledger::reach_line() : host::source(false);
    publish(std::move(*outcome.event));
    ledger::end_lap(ledger::Watching);
  }
  if (outcome.failure) std::rethrow_exception(outcome.failure->error);
}

void wait_for_back_end() {
  if (xla::client != nullptr) xla::client->wait();
}

void report_defect(const Compiled& compiled) {
  if (compiled.defect.empty()) return;
  const std::string call = "a whole trace: " + compiled.defect;
  refuse_if_strict(call);
  count_route(trace::Route::Fallback, "lazuli::compile", call);
}

}  // namespace lazuli::runtime
