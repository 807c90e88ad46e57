#pragma once

#include <c10/core/Storage.h>

#include <exception>
#include <tuple>

#include "base/derived.h"
#include "base/dims.h"
#include "base/residence.h"
#include "ir/sharding.h"

// Laziness lives in the storage. A device tensor is an ordinary strided tensor; its storage's data
// pointer is only a name, which leads to a State.
namespace lazuli::device {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
inline c10::Device the_device() { return {kType, 0}; }

struct Buffer {
  explicit Buffer(Residence residence = {}) : residence(std::move(residence)) {}
  explicit Buffer(c10::Storage host)
      : residence{memory::Block(static_cast<char*>(host.mutable_data()))},
        shared(std::move(host)) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (shared) std::ignore = residence.block.release();
  }

  // `host::storage_mutex` guards it. Its host memory stays unless its storage is private.
  Residence residence;
  Derived derived;
  // If it is set, it owns the host memory, which other processes read and write at any time. Then
  // no work on it may wait, and nothing may be derived from it or kept anywhere else.
  const c10::Storage shared;
};
using BufferRef = std::shared_ptr<Buffer>;

struct Step;

// `host::storage_mutex` guards all that is not atomic.
struct State final : c10::intrusive_ptr_target, Owner {
  int64_t bytes = 0;
  BufferRef buffer;  // The contents as of the last step; null if there have been none.
  Small<std::pair<Step*, int>, 1> users;  // The pending steps that have it, each with its slot.
  bool is_pending = false;                // Its only user writes it.
  std::exception_ptr error;               // Why it has no contents, if its operator never ran.
  std::atomic<bool> alive = true;
  // The count of orphaned bytes of a step that keeps its buffer from being freed.
  std::atomic<std::atomic<int64_t>*> held_by = nullptr;
  std::atomic<int64_t> writes = 0;  // The steps and host accesses that have written it.
  // How XLA is to keep it. That outlasts a stay on the host.
  std::atomic<const ir::Sharding*> sharding = nullptr;

  [[nodiscard]] bool is_shared() const { return buffer && buffer->shared; }
  [[nodiscard]] bool is_private() const override {
    return buffer.use_count() == 1 && users.size() == 1;
  }

  uint64_t address = 0;
  State* previous = nullptr;
  State* next = nullptr;
};

using StateRef = c10::intrusive_ptr<State>;

c10::Allocator* allocator();
// No storage that is made from now on has a lower address.
uint64_t next_address();
c10::Storage new_storage(int64_t bytes);
// Throws if the storage is not the device's.
State& state_of(const c10::Storage& storage);

}  // namespace lazuli::device
