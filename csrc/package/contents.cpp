#include "package/contents.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <system_error>

#include "base/numbers.h"
#include "base/room.h"
#include "package/failure.h"

namespace lazuli::package {

Contents::Contents(std::string path, Access access) : access(access), path_(std::move(path)) {
  // Opening a pipe would otherwise wait for its writer.
  const int descriptor = open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) fail("open");
  descriptor_.reset(new int(descriptor), [](const int* owned) {
    close(*owned);
    delete owned;
  });
  struct stat status{};
  if (fstat(descriptor, &status) != 0) fail("open");
  if (!S_ISREG(status.st_mode)) throw Failure(LAZULI_BAD_FILE, path_, " is not a regular file");
  bytes_ = status.st_size;
  if (bytes_ == 0) throw Failure(LAZULI_BAD_FILE, path_, " is empty");

  // Pages that are never fetched, such as those of other targets, take no memory.
  const int own = MAP_PRIVATE | MAP_ANONYMOUS | (access == Access::Sample ? MAP_NORESERVE : 0);
  void* start = access == Access::Map ? mmap(nullptr, bytes_, PROT_READ, MAP_SHARED, descriptor, 0)
                                      : mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, own, -1, 0);
  if (start == MAP_FAILED && access == Access::Map) fail("map");
  if (start == MAP_FAILED) fail_to_allocate(bytes_);
  pages_.reset(static_cast<char*>(start), [size = bytes_](char* data) { munmap(data, size); });
  // Weights are streamed once a run, and huge pages spare them most page walks.
  if (access != Access::Sample) madvise(start, bytes_, MADV_HUGEPAGE);
}

void Contents::fail(const char* action) const {
  const int cause = errno;
  throw std::system_error(cause, std::generic_category(), str("cannot ", action, " ", path_));
}

void Contents::fail_to_allocate(int64_t bytes) const {
  throw Failure(LAZULI_NO_MEMORY, "cannot allocate ", bytes, " bytes for ", path_,
                ". A mapped package needs no such memory");
}

void Contents::require_room(int64_t bytes) const {
  if (access != Access::Copy) return;
  const auto room = memory::Room::now();
  if (room.is_limited && bytes > room.available + room.swap) fail_to_allocate(bytes);
}

void Contents::fetch(int64_t offset, int64_t bytes) const {
  if (access == Access::Map) return;
  for (const int64_t end = offset + bytes; offset < end;) {
    const int64_t count = pread(*descriptor_, pages_.get() + offset, end - offset, offset);
    if (count == 0) throw Failure(LAZULI_BAD_FILE, path_, " was truncated while it was read");
    if (count < 0 && errno != EINTR) fail("read");
    if (count > 0) offset += count;
  }
}

void Contents::forget(int64_t offset, int64_t bytes) const {
  const int64_t page = getpagesize();
  const int64_t begin = round_up(offset, page);
  const int64_t end = (offset + bytes) / page * page;
  if (access != Access::Copy && begin < end)
    madvise(pages_.get() + begin, end - begin, MADV_DONTNEED);
}

void Contents::seal() {
  descriptor_.reset();
  mprotect(pages_.get(), bytes_, PROT_READ);
}

}  // namespace lazuli::package
