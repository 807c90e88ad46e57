#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <unordered_map>

#include "observe/source.h"
#include "trace/signature.h"

namespace lazuli::device {

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

// A tensor as it was when a captured call first used it. A trace knows only storages, so
// `p.data = other` shows here alone.
struct Sighting {
  explicit Sighting(const at::Tensor& seen);

  [[nodiscard]] bool holds() const;
  // What `holds` will read.
  void prefetch() const;
  [[nodiscard]] bool is_on_device() const;

  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
  WeakStorage storage;
  trace::Layout layout;
  int64_t offset;
  bool requires_grad;
  bool written = false;  // By a replay.
};

// Bytes of the CPU that a captured call has read. What it made of them is a constant of its trace.
struct HostRead {
  [[nodiscard]] bool holds() const;
  // Whether they were few enough to be copied.
  [[nodiscard]] bool is_kept() const { return length(contents) == bytes; }

  WeakStorage storage;
  int64_t begin, bytes;
  std::string contents;
};

void count_write(c10::TensorImpl& tensor);

// Sees the operators that one thread calls, on any device, without changing how they run.
class Witness {
 public:
  void start();
  // It hears nothing from now on.
  void deafen();
  // This has to be called outside any operator, and outside any backward pass, which works with a
  // copy of the thread's callbacks.
  void stop();
  // An argument is noted only `by_name`, since a replay is given another.
  void overlook(const at::Tensor& tensor) { seen_[tensor.unsafeGetTensorImpl()]; }
  void note(const at::Tensor& tensor, bool by_name = false);
  void note_contents(const at::Tensor& tensor);

  // The tensors and the memory that are still alive.
  [[nodiscard]] std::vector<Sighting> survivors() const;
  [[nodiscard]] std::vector<HostRead> surviving_reads();
  // Whether those that were noted by name are as they were then.
  [[nodiscard]] bool all_hold() const;

  bool ran_backward = false;
  bool drew = false;  // On the CPU.
  const Source* draw_source = nullptr;
  int depth = 0;                          // Of operators that call others.
  std::vector<at::Tensor> host_operands;  // Of the operator that is running.

 private:
  std::unordered_map<const c10::TensorImpl*, std::optional<Sighting>> seen_;
  std::vector<const c10::TensorImpl*> named_;
  std::map<std::tuple<const c10::StorageImpl*, int64_t, int64_t>, HostRead> reads_;
  Small<uint64_t> callbacks_;
};

}  // namespace lazuli::device
