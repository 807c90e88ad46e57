#include "device/storage.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <malloc.h>

#include "base/fork.h"
#include "base/room.h"

namespace lazuli::device {
namespace {

// Addresses are handed out from a range that no process can map, and never overlap.
constexpr uint64_t kFirstAddress = uint64_t{1} << 60;
constexpr uint64_t kAddressRange = uint64_t{1} << 62;

ForkSafeMutex allocator_mutex;

class Allocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    State* state = c10::make_intrusive<State>().release();
    state->bytes = static_cast<int64_t>(bytes);
    const std::scoped_lock lock(allocator_mutex);
    state->address = kFirstAddress + used_ % kAddressRange;
    used_ += round_up(state->bytes + 1, 256);
    state->next = std::exchange(newest_, state);
    if (state->next != nullptr) state->next->previous = state;
    allocated_.increase(bytes);
    count_.increase(1);
    return {std::bit_cast<void*>(state->address), state, &release, the_device()};
  }

  static void release(void* context);

  // Serialization wraps a storage's address in a storage of its own.
  State* find(const void* address) {
    const std::scoped_lock lock(allocator_mutex);
    State* state = newest_;
    while (state != nullptr && state->address != reinterpret_cast<uint64_t>(address))
      state = state->next;
    return state;
  }

  void copy_data(void* /*to*/, const void* /*from*/, size_t /*count*/) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "lazuli storages cannot be copied through raw pointers");
  }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {
    memory::trim();
    malloc_trim(0);  // The small blocks are malloc's.
  }
  void recordStream(const c10::DataPtr& /*data*/, c10::Stream /*stream*/) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex /*device*/) override {
    const memory::Usage usage = memory::usage();
    const std::scoped_lock lock(allocator_mutex);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation[0] = stats.active[0] = count_;
    stats.allocated_bytes[0] = stats.active_bytes[0] = stats.requested_bytes[0] = allocated_;
    reserved_.current =
        std::max(allocated_.current, static_cast<int64_t>(usage.in_use + usage.pooled));
    reserved_.peak = std::max({reserved_.peak, reserved_.current, allocated_.peak});
    stats.reserved_bytes[0] = reserved_;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex /*device*/) override {
    const std::scoped_lock lock(allocator_mutex);
    for (auto* stat : {&count_, &allocated_, &reserved_}) stat->reset_accumulated();
  }
  void resetPeakStats(c10::DeviceIndex /*device*/) override {
    const std::scoped_lock lock(allocator_mutex);
    for (auto* stat : {&count_, &allocated_, &reserved_}) stat->reset_peak();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex /*device*/) override {
    const memory::Room room = memory::Room::now();
    return {room.available, room.total};
  }

  uint64_t next_address() {
    const std::scoped_lock lock(allocator_mutex);
    return kFirstAddress + used_ % kAddressRange;
  }

 private:
  State* newest_ = nullptr;
  uint64_t used_ = 0;
  c10::CachingAllocator::Stat count_, allocated_, reserved_;
};

Allocator& instance() {
  static auto* const allocator = new Allocator;
  return *allocator;
}

void Allocator::release(void* context) {
  const auto state = c10::intrusive_ptr<State>::reclaim(static_cast<State*>(context));
  state->alive = false;
  if (std::atomic<int64_t>* orphaned = state->held_by.load()) *orphaned += state->bytes;
  Allocator& self = instance();
  const std::scoped_lock lock(allocator_mutex);
  (state->previous != nullptr ? state->previous->next : self.newest_) = state->next;
  if (state->next != nullptr) state->next->previous = state->previous;
  self.allocated_.decrease(state->bytes);
  self.count_.decrease(1);
}

}  // namespace

c10::Allocator* allocator() { return &instance(); }

uint64_t next_address() { return instance().next_address(); }

c10::Storage new_storage(int64_t bytes) {
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes), instance().allocate(bytes),
          &instance(), true};
}

State& state_of(const c10::Storage& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  if (data.get_deleter() == &Allocator::release) return *static_cast<State*>(data.get_context());
  State* state = instance().find(data.get());
  TORCH_CHECK(
      state != nullptr,
      "this lazuli tensor was made from a raw pointer that is not the start of a lazuli storage");
  return *state;
}

}  // namespace lazuli::device
