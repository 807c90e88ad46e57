// Each thread records into a step of its own. Any number of steps may read a storage, but one that
// writes it has it alone: a thread first ends the steps that are in its way.
#pragma once

#include "device/storage.h"
#include "observe/host.h"
#include "runtime/execute.h"

namespace lazuli::device {

// The lock on all steps and storages guards it. While it runs, only its runner may look inside.
struct Step {
  trace::Trace trace;
  std::vector<StateRef> states;  // By slot. A captured call has none for its temporaries.
  bool may_raise = false;
  int previews = 0;  // The host reads that have not ended it.
  int64_t start_ns = 0;
  std::exception_ptr error;  // Of a run by another thread, until its own thread has raised it.
  std::atomic<int64_t> orphaned_bytes = 0;  // Of the buffers that only it keeps alive.
  std::atomic<bool> is_running = false;
  std::atomic<bool> has_thread = true;

  [[nodiscard]] bool is_empty() const { return !is_running && trace.nodes.empty(); }
  // -1 if it does not use the storage.
  [[nodiscard]] int slot_of(const State& state) const;
  // Notes that a slot's storage is used, and then that it is written.
  void use(int slot);
  void write(int slot);
  [[nodiscard]] trace::Memory memory() const;
  void clear() noexcept;
};

// One call's hold on the steps. It has their lock, but lets go of it to run or to wait.
class Steps {
 public:
  Steps();
  Steps(const Steps&) = delete;
  Steps& operator=(const Steps&) = delete;
  ~Steps();

  // This thread's.
  [[nodiscard]] Step& own() const { return *own_; }
  // Some other thread's step that has to end before this use of the storage, or null.
  [[nodiscard]] Step* rival(const State& state, bool written) const;
  // The steps whose threads have gone; with `all`, those of all other threads.
  [[nodiscard]] Small<Step*> others(bool all) const;

  // Ends the steps that `next` names, until it names none. Then this thread's step is not running,
  // and has raised any error that it had. If their work `is_needed`, it also raises that of a
  // thread that has gone.
  void settle(llvm::function_ref<Step*()> next, runtime::Ending ending, bool is_needed = true);
  // As Python does for a thread that ends with an exception.
  void log_errors_of_the_gone();
  // Runs this thread's step, which has work.
  void end_own(runtime::Ending ending) { end(*own_, ending); }

 private:
  void end(Step& step, runtime::Ending ending);
  void wait_while(const std::atomic<bool>& flag);
  void let_others_in();

  std::unique_lock<host::OuterMutex> lock_;
  Step* own_;
  bool keeps_others_out_ = false;
};

// See step::leave_short_steps_to_aten.
inline thread_local bool aten_runs_short_steps = false;
// See step::leave_replays_pending.
inline thread_local bool replays_stay_pending = false;

}  // namespace lazuli::device
