// A file's bytes in memory, each at its offset.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

namespace lazuli::package {

enum class Access : uint8_t {
  Copy,    // What has been fetched stays as it was, whatever happens to the file.
  Map,     // Processes share the file's pages, and see any write to it.
  Sample,  // As Copy, but what has been forgotten is lost.
};

class Contents {
 public:
  Contents(std::string path, Access access);

  [[nodiscard]] const char* data() const { return pages_.get(); }
  [[nodiscard]] int64_t bytes() const { return bytes_; }

  // Throws a Failure if so many more bytes would have a container's limit end the process.
  void require_room(int64_t bytes) const;
  // No byte may be used before it has been fetched. Threads may fetch at once.
  void fetch(int64_t offset, int64_t bytes) const;
  // Gives back the memory of these bytes, unless they are a copy that has to last.
  void forget(int64_t offset, int64_t bytes) const;
  // Closes the file: nothing more can be fetched.
  void seal();

  const Access access;

 private:
  [[noreturn]] void fail(const char* action) const;
  [[noreturn]] void fail_to_allocate(int64_t bytes) const;

  const std::string path_;
  std::shared_ptr<const int> descriptor_;
  int64_t bytes_ = 0;
  std::shared_ptr<char> pages_;
};

}  // namespace lazuli::package
