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
void bring_to_host(trace::Memory& memory, const std::vector<bool>& taken_over = {}) {
  const std::scoped_lock lock(host::storage_mutex());
  for (int slot = 0; slot < length(memory.buffers); ++slot) {
    ir::InputBuffer& buffer = memory.buffers[slot];
    if (buffer.residence == nullptr || (slot < length(taken_over) && taken_over[slot])) continue;
    buffer.data = buffer.reclaim();
    buffer.residence = nullptr;
    buffer.owner = nullptr;
  }
}

int64_t bytes_in_use() { return static_cast<int64_t>(memory::usage().in_use); }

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

// Runs the stages, and notes their kernels' times and memory in `watched`, if that is given.
class StageRunner {
 public:
  StageRunner(const trace::Trace& trace, const Compiled& compiled, trace::Memory& memory,
              Event* watched)
      : trace_(trace),
        compiled_(compiled),
        memory_(memory),
        watched_(watched),
        bytes_before_(watched != nullptr ? bytes_in_use() : 0) {}

  // Returns the first call that has not run, since a check or a call failed or memory ran out.
  // Everything is then as it was before that call. A replay needs less memory at a time, and finds
  // the operator that raises.
  int run() {
    for (int i = 0; i < length(compiled_.stages); ++i) {
      std::optional<Draws> draws;
      try {
        made_.clear();
        if (compiled_.stages[i].program->draws) draws.emplace();
        if (i == 0) take_memory();
        if (run(compiled_.stages[i])) continue;
      } catch (const OutOfMemory&) {     // NOLINT(bugprone-empty-catch): as for a failed check.
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      }
      if (draws) draws->take_back();
      forget_from(i);
      return compiled_.stages[i].first_node;
    }
    return compiled_.stages.empty() ? 0 : length(trace_.nodes);
  }

 private:
  void take_memory() {
    if (compiled_.has_own_memory()) return;
    bring_to_host(memory_, compiled_.taken_over);
    const int64_t before = watched_ != nullptr ? bytes_in_use() : 0;
    workspace_ = memory::workspace(compiled_.workspace_bytes);
    // The block may be far larger than this step needs.
    if (watched_ != nullptr) bytes_before_ += bytes_in_use() - before - compiled_.workspace_bytes;
    for (const Compiled::Temporary& temporary : compiled_.temporaries)
      memory_.buffers[temporary.slot].data = workspace_.get() + temporary.offset;
  }

  bool run(const Compiled::Stage& stage) {
    const Program& program = *stage.program;
    const bool is_remote = program.executable->has_own_memory();
    Small<char*, 16> outputs;
    Small<Residence*, 0> residences;
    for (const int own : program.output_slots) {
      const int slot = stage.slots[own];
      const trace::Slot& info = trace_.slots[slot];
      if (!info.input && memory_.buffers[slot].data == nullptr) {
        made_.push_back(slot);
        if (!is_remote) memory_.make(slot, info.bytes);
      }
      outputs.push_back(memory_.buffers[slot].data);
      if (is_remote)
        residences.push_back(info.input ? memory_.buffers[slot].residence : &memory_.made[slot]);
    }
    inputs_.clear();
    for (const int slot : stage.slots) {
      inputs_.push_back(memory_.buffers[slot]);
      // An earlier stage may have written it.
      if (!is_remote && trace_.slots[slot].written) inputs_.back().derived = nullptr;
    }
    std::span<const ir::Word> params =
        std::span(trace_.params).subspan(stage.first_param, stage.params);
    if (!program.assumptions.digits.empty()) {
      extended_.assign(params.begin(), params.end());
      program.assumptions.append_digits(extended_);
      params = extended_;
    }
    const int threads = at::in_parallel_region() ? 1 : at::get_num_threads();
    ir::Invocation invocation{inputs_, outputs, params, threads, residences};
    invocation.workspace = workspace_ ? workspace_.get() + stage.workspace : nullptr;
    const std::span<const ir::Kernel> kernels = program.executable->kernels();
    const auto observe = [&](int kernel, llvm::function_ref<void()> run) {
      RECORD_USER_SCOPE("lazuli::" + kernels[kernel].name);
      // A program takes all its memory before its first kernel.
      if (watched_ != nullptr && kernel == 0)
        watched_->bytes_taken = std::max(watched_->bytes_taken, bytes_in_use() - bytes_before_);
      const int64_t start = metrics::now_ns();
      run();
      // A kernel may run again and again in a For, or never in an If.
      if (watched_ != nullptr)
        std::span(watched_->kernel_ns).last(kernels.size())[kernel] += metrics::now_ns() - start;
    };
    if (watched_ != nullptr)
      watched_->kernel_ns.resize(watched_->kernel_ns.size() + kernels.size());
    if (watched_ != nullptr || at::hasCallbacks()) invocation.around_kernel = observe;
    std::unique_lock lock(host::storage_mutex(), std::defer_lock);
    if (is_remote) lock.lock();
    return program.executable->run(invocation);
  }

  void forget_from(int stage) {
    for (const int slot : made_) {
      memory_.made[slot] = {};
      memory_.buffers[slot] = {};
    }
    for (const Compiled::Temporary& temporary : compiled_.temporaries) {
      if (temporary.first_stage >= stage || temporary.last_stage < stage)
        memory_.buffers[temporary.slot] = {};
    }
    if (stage == 0) workspace_ = nullptr;
  }

  const trace::Trace& trace_;
  const Compiled& compiled_;
  trace::Memory& memory_;
  Event* watched_;
  int64_t bytes_before_;
  memory::Block workspace_;
  // Of the stage at hand.
  Small<ir::InputBuffer, 16> inputs_;
  std::vector<ir::Word> extended_;
  Small<int, 16> made_;
};

// Once a stage has written an input, a lack of memory is the failure of the next call.
std::optional<trace::Failure> replay_from(int node, const trace::Trace& trace,
                                          trace::Memory& memory) try {
  bring_to_host(memory);
  return replay(trace, memory, node);
} catch (const std::exception&) {
  if (node == 0) throw;
  return trace::Failure{node, std::current_exception()};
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
    outcome.event = {ending, nullptr, std::move(snapshot), compiled, first_run, watched};
  }

  const metrics::Stopwatch stopwatch(time);
  ++executions;
  StageRunner runner(trace, *compiled, memory, watched ? &*outcome.event : nullptr);
  if (const int node = runner.run(); node < length(trace.nodes)) {
    if (outcome.event) outcome.event->was_replayed = true;
    ++(compiled == uncompiled() ? uncompiled_steps : replays);
    outcome.failure = replay_from(node, trace, memory);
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
