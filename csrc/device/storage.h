#pragma once

#include <c10/core/Storage.h>

#include <exception>
#include <tuple>

#include "base/derived.h"
#include "base/residence.h"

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

  // The pending step's lock guards it. Its host memory stays while anyone but its storage refers to
  // the buffer.
  Residence residence;
  Derived derived;
  // If it is set, it owns the host memory, which other processes read and write at any time. Then
  // no work on it may wait, and nothing may be derived from it or kept anywhere else.
  const c10::Storage shared;
};
using BufferRef = std::shared_ptr<Buffer>;

// The pending step's lock guards all that is not atomic.
struct State : c10::intrusive_ptr_target {
  int64_t bytes = 0;
  BufferRef buffer;          // The contents as of the last step; null if there have been none.
  int slot = -1;             // Its place in the pending trace.
  std::exception_ptr error;  // Why it has no contents, if its operator never ran.
  std::atomic<bool> alive = true;
  std::atomic<bool> held_by_step = false;  // The pending step keeps its buffer from being freed.
  std::atomic<int64_t> writes = 0;         // The steps and host accesses that have written it.

  [[nodiscard]] bool is_shared() const { return buffer && buffer->shared; }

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

// The bytes of buffers that only the pending step keeps alive.
inline std::atomic<int64_t> orphaned_bytes = 0;

}  // namespace lazuli::device
