#include "base/memory.h"

#include <pthread.h>
#include <sys/mman.h>

#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

#include "base/dims.h"
#include "base/error.h"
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

struct alignas(kLine) Header {
  size_t capacity;
  uint64_t released_at;
};

// Sixteen sizes for each power of two, so that a slowly growing tensor finds its last block.
size_t capacity_for(size_t bytes) {
  const size_t step = std::max(kLine, std::bit_floor(bytes) / 16);
  return (bytes + step - 1) / step * step + sizeof(Header);
}

void* system_allocate(size_t capacity) {
  if (capacity < kMapFrom || !kPools) return std::aligned_alloc(kLine, capacity);
  const size_t slack = capacity >= kHugePage ? kHugePage : 0;
  void* mapped =
      mmap(nullptr, capacity + slack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  if (slack == 0) return mapped;
  // Weights are streamed once a step; huge pages spare them a page walk every 4 KB.
  const size_t head = -reinterpret_cast<uintptr_t>(mapped) % kHugePage;
  char* start = static_cast<char*>(mapped) + head;
  if (head != 0) munmap(mapped, head);
  munmap(start + round_up(static_cast<int64_t>(capacity), 4096), slack - head);
  madvise(start, capacity, MADV_HUGEPAGE);
  return start;
}

void system_release(Header* header) {
  if (header->capacity < kMapFrom || !kPools) {
    std::free(header);
  } else {
    munmap(header, header->capacity);
  }
}

struct Pool {
  std::mutex mutex;
  std::map<size_t, std::vector<Header*>> unused;
  Usage usage;
  size_t peak = 0;
  uint64_t clock = 0;

  // Drops the blocks that have waited longest.
  void shrink_to(size_t bytes) {
    if (usage.pooled <= bytes) return;
    std::vector<Header*> blocks;
    for (auto& [capacity, list] : unused) blocks.insert(blocks.end(), list.begin(), list.end());
    std::ranges::sort(blocks, {}, &Header::released_at);
    unused.clear();
    for (Header* header : blocks) {
      if (usage.pooled > bytes - bytes / 8) {
        usage.pooled -= header->capacity;
        system_release(header);
      } else {
        unused[header->capacity].push_back(header);
      }
    }
  }
};

Pool& pool() {
  static Pool* const instance = [] {
    const auto unlock = [] { pool().mutex.unlock(); };
    pthread_atfork([] { pool().mutex.lock(); }, unlock, unlock);
    return new Pool;  // Never destroyed: tensors are released until the very end of the process.
  }();
  return *instance;
}

}  // namespace

void* allocate(size_t bytes) {
  static auto& system_allocations = metrics::counter("system_allocations");
  const size_t capacity = capacity_for(std::min(bytes, SIZE_MAX / 4));
  Pool& p = pool();
  const std::scoped_lock lock(p.mutex);
  Header* header = nullptr;
  if (const auto found = p.unused.find(capacity);
      found != p.unused.end() && !found->second.empty()) {
    header = found->second.back();
    found->second.pop_back();
    p.usage.pooled -= capacity;
  } else {
    // The pool never takes the process much beyond what it has needed at one time.
    const size_t needed = p.usage.in_use + capacity;
    const size_t peak = std::max(p.peak, needed);
    p.shrink_to(peak - needed + std::max(kAlwaysKept, peak / 8));
    header = static_cast<Header*>(system_allocate(capacity));
    if (header == nullptr) throw OutOfMemory(str("lazuli: cannot allocate ", bytes, " bytes"));
    header->capacity = capacity;
    ++system_allocations;
  }
  p.usage.in_use += capacity;
  p.peak = std::max(p.peak, p.usage.in_use);
  return header + 1;
}

void release(void* data) noexcept {
  if (data == nullptr) return;
  Header* header = static_cast<Header*>(data) - 1;
  Pool& p = pool();
  const std::scoped_lock lock(p.mutex);
  header->released_at = ++p.clock;
  p.usage.in_use -= header->capacity;
  p.usage.pooled += header->capacity;
  p.unused[header->capacity].push_back(header);
  if (!kPools) p.shrink_to(0);
}

void prefer_huge_pages(void* data, size_t bytes) {
  const size_t head = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (bytes < head + kHugePage) return;
  madvise(static_cast<char*>(data) + head, (bytes - head) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

void trim() {
  Pool& p = pool();
  const std::scoped_lock lock(p.mutex);
  p.shrink_to(0);
  p.peak = p.usage.in_use;
}

Usage usage() {
  const std::scoped_lock lock(pool().mutex);
  return pool().usage;
}

}  // namespace lazuli::memory
