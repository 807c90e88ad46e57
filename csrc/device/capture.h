#pragma once

#include <ATen/core/Tensor.h>
#include <llvm/ADT/DenseMap.h>

#include <unordered_map>

#include "device/step.h"
#include "device/witness.h"

// A trace that is recorded once, apart from the pending step, and run many times.
namespace lazuli::device {

class Capture {
 public:
  // Whether a replay on these arguments would do what the recorded calls would.
  [[nodiscard]] bool accepts(std::span<const at::Tensor> arguments) const;
  // Whether a tensor from outside has died or changed, so that no replay can be right any more.
  [[nodiscard]] bool is_stale() const;
  // Runs it as a step of its own, and returns new tensors for its results.
  [[nodiscard]] std::vector<at::Tensor> replay(std::span<const at::Tensor> arguments) const;

  // The storages that the recorded calls made, and that something but the results kept alive.
  [[nodiscard]] int kept() const;
  // Whether a replay writes the storage of this tensor from outside, or of this recorded argument.
  [[nodiscard]] bool writes(const at::Tensor& tensor) const;
  // Whether it has read more of the CPU's tensors than it can check before each replay.
  [[nodiscard]] bool reads_too_much() const;
  // It changes with any write to a storage from outside. Empty if a replay is such a write.
  [[nodiscard]] std::optional<uint64_t> stamp() const;
  [[nodiscard]] const trace::Trace& trace() const { return trace_; }

 private:
  friend class Recording;

  // Where a slot's storage comes from.
  struct Place {
    enum Kind : uint8_t { Temporary, Result, Kept, Outside, Argument };
    Kind kind = Temporary;
    WeakStorage storage{c10::intrusive_ptr<c10::StorageImpl>()};
    int argument = -1;    // The first one on it.
    bool pinned = false;  // An argument that is also reached in some other way.
    // What the calls reach of an argument's storage, in bytes, and their largest element.
    int64_t begin = INT64_MAX, end = 0, unit = 1;
  };
  struct View {
    int slot;
    trace::Layout layout;
    int64_t offset;
    bool requires_grad, conj, neg;
  };

  [[nodiscard]] int64_t shift_of(int slot, std::span<const at::Tensor> arguments) const;
  // Its trace, with the offsets of these arguments.
  [[nodiscard]] trace::Trace trace_for(std::span<const at::Tensor> arguments) const;
  [[nodiscard]] std::vector<at::Tensor> results_on(std::span<const c10::Storage> storages,
                                                   std::span<const at::Tensor> arguments) const;

  trace::Trace trace_;
  std::vector<Place> places_;
  std::vector<View> arguments_, results_;
  std::vector<c10::Storage> held_;  // Constants, and all that a graph reads.
  std::vector<trace::SignatureRef> run_by_aten_;
  std::vector<Sighting> sightings_;
  std::vector<HostRead> host_reads_;
  std::vector<std::pair<at::Tensor, at::Tensor>>
      uploads_;                                           // A graph's constants, and their sources.
  llvm::DenseMap<const c10::StorageImpl*, int> outside_;  // Their slots.
};

// While it is active, it takes the calls of the thread that made it in place of the pending step.
class Recording {
 public:
  // What happens if the host needs a value. The calls so far are run, except in a graph. An audit
  // gives up too, and is left out of the counters.
  enum Mode : uint8_t { Raises, GivesUp, Audits, Graph };

  explicit Recording(Mode mode);
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;
  ~Recording();

  static Recording* active();

  // A tensor that each replay is given anew.
  void add_argument(const at::Tensor& tensor);
  // As step::record.
  void add(const trace::SignatureRef& signature, const step::Tensors& tensors,
           std::span<const ir::Word> params, Small<c10::Storage, 3>& results);
  // A constant with the contents of a CPU tensor.
  at::Tensor upload(const at::Tensor& cpu);
  // Around the recording of a random operator. The first returns false if the recording has ended.
  bool before_draw();
  void after_draw();
  // Ends the recording, because the host needs a value.
  void interrupt(runtime::Ending ending);
  // Ends the recording, and lets the call go on as ordinary steps.
  void give_up(const std::string& why);

  // The rest is for after the last call, in this order. `stop` raises if a replay would be wrong.
  void stop();
  // Whether a tensor is on a storage that a replay makes, or takes from its arguments.
  [[nodiscard]] bool follows(const at::Tensor& tensor) const;
  // Whether a replay of `earlier` on these arguments would make the calls that this has recorded.
  [[nodiscard]] bool repeats(const Capture& earlier, std::span<const at::Tensor> arguments) const;
  void add_result(const at::Tensor& tensor);
  // Runs the calls, except in a graph, and returns the results.
  std::vector<at::Tensor> finish(std::span<const at::Tensor> arguments);

  // Null if it has been interrupted.
  std::shared_ptr<Capture> capture = std::make_shared<Capture>();
  std::string obstacle;  // Why it was.
  Witness witness;

 private:
  int slot_of(const c10::Storage& storage, bool is_result = false);
  Capture::View view_of(const at::Tensor& tensor);
  void leave();
  void refuse(const std::string& what, const Source* source);
  std::vector<c10::Storage> sort_out();

  Mode mode_;
  uint64_t first_address_ = next_address();
  std::vector<StateRef> states_;  // By slot.
  std::unordered_map<const State*, int> slots_;
  std::exception_ptr unfinished_;  // What another thread gets for reading a result too early.
  // The default generator as it was at the start, and as it is expected to be now.
  at::Tensor first_generator_, expected_generator_;
  bool draws_ = false;
};

}  // namespace lazuli::device
