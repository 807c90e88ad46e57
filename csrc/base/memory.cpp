// The pool: blocks in size classes, kept after their release for as long as that stays near the
// peak.
#include "base/memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/fork.h"
#include "base/numbers.h"
#include "base/room.h"
#include "observe/metrics.h"

namespace lazuli::memory {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kMapFrom = size_t{256} << 10;
constexpr size_t kHugePage = size_t{2} << 20;
constexpr size_t kAlwaysKept = size_t{16} << 20;

// The address sanitizer has to see each block made and freed.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kPools = false;
#else
constexpr bool kPools = true;
#endif

// An unused block is in two lists, linked through its header: releasing it must take no memory.
struct alignas(kLine) Header {
  struct Links {
    Header* older = nullptr;
    Header* newer = nullptr;
  };
  Links by_size, by_age;
  size_t capacity = 0;
};

template <Header::Links Header::* Member>
struct List {
  Header* oldest = nullptr;
  Header* newest = nullptr;

  void add(Header* header) {
    header->*Member = {newest, nullptr};
    (newest != nullptr ? (newest->*Member).newer : oldest) = header;
    newest = header;
  }
  void remove(Header* header) {
    const auto [older, newer] = header->*Member;
    (older != nullptr ? (older->*Member).newer : oldest) = newer;
    (newer != nullptr ? (newer->*Member).older : newest) = older;
  }
};

// Sixteen sizes for each power of two, so that a slowly growing tensor finds its last block.
constexpr size_t kSizesPerDoubling = 16;
size_t step_for(size_t bytes) { return std::max(kLine, std::bit_floor(bytes) / kSizesPerDoubling); }

size_t capacity_for(size_t bytes) {
  const size_t step = step_for(bytes);
  return (bytes + step - 1) / step * step + sizeof(Header);
}

size_t size_class(size_t capacity) {
  const size_t bytes = capacity - sizeof(Header);
  const size_t step = step_for(bytes);
  return std::countr_zero(step / kLine) * kSizesPerDoubling + (bytes >> std::countr_zero(step));
}

// Weights are streamed once a step; huge pages spare them a page walk every 4 KB.
char* map_huge_pages(size_t bytes) {
  void* mapped =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const size_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* start = static_cast<char*>(mapped) + head;
  if (head != 0) munmap(mapped, head);
  munmap(start + bytes, kHugePage - head);
  madvise(start, bytes, MADV_HUGEPAGE);
  return start;
}

// Blocks that would fill few huge pages share them: each is cut from the front of a larger mapping,
// and is unmapped alone. The pool's lock is held.
void* system_allocate(size_t capacity) {
  constexpr size_t kSharedMapping = 8 * kHugePage;
  static std::span<char> uncut;
  if (capacity < kMapFrom || !kPools) return std::aligned_alloc(kLine, capacity);
  const auto bytes = static_cast<size_t>(round_up(static_cast<int64_t>(capacity), getpagesize()));
  if (bytes > kSharedMapping / 2) return map_huge_pages(bytes);
  if (bytes > uncut.size()) {
    char* fresh = map_huge_pages(kSharedMapping);
    if (fresh == nullptr) return map_huge_pages(bytes);
    if (!uncut.empty()) munmap(uncut.data(), uncut.size());
    uncut = {fresh, kSharedMapping};
  }
  return std::exchange(uncut, uncut.subspan(bytes)).data();
}

void system_release(Header* header) {
  if (header->capacity < kMapFrom || !kPools) {
    std::free(header);
  } else {
    munmap(header, header->capacity);
  }
}

// Made first, so that a fork takes these locks last, after it has waited for those who need them.
[[gnu::init_priority(101)]] ForkSafeMutex pool_mutex;

struct Pool {
  std::array<List<&Header::by_size>, 64 * kSizesPerDoubling> by_size;
  List<&Header::by_age> by_age;
  Usage usage;
  size_t peak = 0;
  size_t unchecked = 0;  // Bytes taken from the system since it was last asked for room.
  struct {
    int64_t good = 0, bad = 0, failed = 0;
  } injected;

  Header* take(Header* header) {
    by_size[size_class(header->capacity)].remove(header);
    by_age.remove(header);
    usage.pooled -= header->capacity;
    return header;
  }

  // Drops the blocks that have waited longest.
  void shrink_to(size_t bytes) {
    if (usage.pooled <= bytes) return;
    while (usage.pooled > bytes - bytes / 8) system_release(take(by_age.oldest));
  }

  bool fails_on_purpose() {
    if (injected.failed == injected.bad || injected.good-- > 0) return false;
    ++injected.failed;
    return true;
  }

  // Beyond a container's limit, allocations succeed and the process is killed when it fills them.
  bool has_room_for(size_t capacity) {
    // Asking takes a small part of the time that it takes to fault in so many pages.
    constexpr size_t kBytesBetweenChecks = size_t{16} << 20;
    unchecked += capacity;
    if (unchecked < kBytesBetweenChecks) return true;
    unchecked = 0;
    const auto fits = [&](size_t margin) {
      const Room room = Room::now();
      // The system does not count a block until it is filled.
      const int64_t left =
          std::min(room.available, room.total - static_cast<int64_t>(usage.in_use));
      return !room.is_limited ||
             std::cmp_less_equal(capacity + margin, left + (margin > 0 ? 0 : room.swap));
    };
    if (fits(kBytesBetweenChecks)) return true;
    shrink_to(0);
    unchecked = kBytesBetweenChecks;
    return fits(0);
  }

  // Null if there is no memory.
  Header* find_or_make(size_t capacity, size_t most_capacity) {
    static auto& system_allocations = metrics::counter("system_allocations");
    for (size_t i = size_class(capacity), last = size_class(most_capacity); i <= last; ++i) {
      if (Header* unused = by_size[i].newest) return take(unused);
    }
    // The pool never takes the process much beyond what it has needed at one time.
    const size_t needed = usage.in_use + capacity;
    const size_t most = std::max(peak, needed);
    shrink_to(most - needed + std::max(kAlwaysKept, most / 8));
    if (capacity >= kMapFrom && !has_room_for(capacity)) return nullptr;
    void* memory = system_allocate(capacity);
    if (memory == nullptr) {
      shrink_to(0);
      memory = system_allocate(capacity);
    }
    if (memory == nullptr) return nullptr;
    ++system_allocations;
    auto* header = new (memory) Header;
    header->capacity = capacity;
    return header;
  }
};

// It has no destructor: tensors are released until the very end of the process.
constinit Pool pool;

}  // namespace

void* allocate(size_t bytes, size_t most_bytes) {
  const size_t capacity = capacity_for(std::min(bytes, SIZE_MAX / 4));
  const size_t most = capacity_for(std::min(std::max(bytes, most_bytes), SIZE_MAX / 4));
  const std::scoped_lock lock(pool_mutex);
  Header* header = pool.fails_on_purpose() ? nullptr : pool.find_or_make(capacity, most);
  if (header == nullptr) throw OutOfMemory(str("lazuli: cannot allocate ", bytes, " bytes"));
  pool.usage.in_use += header->capacity;
  pool.peak = std::max(pool.peak, pool.usage.in_use);
  return header + 1;
}

void release(void* data) noexcept {
  if (data == nullptr) return;
  Header* header = static_cast<Header*>(data) - 1;
  const std::scoped_lock lock(pool_mutex);
  pool.usage.in_use -= header->capacity;
  pool.usage.pooled += header->capacity;
  pool.by_size[size_class(header->capacity)].add(header);
  pool.by_age.add(header);
  if (!kPools) pool.shrink_to(0);
}

void prefer_huge_pages(void* data, size_t bytes) {
  const size_t head = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (bytes < head + kHugePage) return;
  madvise(static_cast<char*>(data) + head, (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void trim() {
  const std::scoped_lock lock(pool_mutex);
  pool.shrink_to(0);
  pool.peak = pool.usage.in_use;
}

int64_t inject_failures(int64_t good, int64_t bad) {
  const std::scoped_lock lock(pool_mutex);
  return std::exchange(pool.injected, {good, bad, 0}).failed;
}

Usage usage() {
  const std::scoped_lock lock(pool_mutex);
  return pool.usage;
}

}  // namespace lazuli::memory
