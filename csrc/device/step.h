#pragma once

#include <ATen/core/TensorBase.h>

#include "device/storage.h"
#include "runtime/event.h"

// The pending step: the operators that this thread has recorded since its last one ended. Where a
// storage is in another thread's step, that ends first. An error is raised in its operator's
// thread.
namespace lazuli::device::step {

using runtime::Ending;
using Tensors = Small<const at::TensorBase*, 8>;

// Appends a call, and adds the storages of its defined results to `results`. It returns false
// instead if an operand that is already computed breaks a requirement, or is in shared memory.
[[nodiscard]] bool record(const trace::SignatureRef& signature, const Tensors& tensors,
                          std::span<const ir::Word> params, Small<c10::Storage, 3>& results);

// Runs what is pending in this thread, and what threads that have gone left behind.
void end(Ending ending = {Ending::Sync}, bool of_all_threads = false);

// Ends the step, and runs a whole trace as the next one. `states` are by slot, and null where
// nothing outlives the run. The old contents of those that are not inputs are dropped.
void run(trace::Trace trace, std::vector<StateRef> states);

// While it is on, a short step that this thread ends is run by ATen if it would have to be
// compiled. That suits the bookkeeping between a model's calls, whose shapes never repeat. It
// returns what it was.
bool leave_short_steps_to_aten(bool on);

// While it is on, `run` leaves its trace pending, unless that draws random numbers. What is
// recorded next then joins it in one program. It returns what it was.
bool leave_replays_pending(bool on);

// Raises now whatever error the pending work would raise. It ends the step only if it has to.
void resolve_checks();

struct Use {
  State* state;
  bool written;
  bool overwritten = false;  // Its old contents do not matter.
  bool anywhere = false;     // The user attends to its residence, under its lock.
};
// The memory of storages, for the host to use at once. It ends the step only if it has to.
Small<BufferRef> acquire(std::span<const Use> uses, Ending ending);
// Moves a storage, with its contents if it has any, into a CPU storage of its size that other
// processes can map. One that is shared already stays where it is.
void share(State& state, c10::Storage memory);
// That CPU storage, or a null one.
c10::Storage shared_memory(const State& state);
// From now on a storage is kept so. If the host has its contents, it hands them over at once. It
// returns false if a step has to do that, and then the caller records `lazuli::shard_`.
[[nodiscard]] bool shard(State& state, const ir::Sharding* sharding);
// How the storage would enter a step. The caller holds the lock.
const ir::Sharding* stored_sharding(const State& state);
// Whether acquiring a storage for writing would end the step.
bool is_involved(const State& state);
bool has_contents(const State& state);
bool is_pending(const State& state);

// The pending work, as if only the given storages were alive; as it is if there are none. It is
// empty if none of them waits for anything.
trace::Trace pending_trace(std::span<State* const> states);

}  // namespace lazuli::device::step
