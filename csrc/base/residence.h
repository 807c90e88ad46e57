#pragma once

#include <memory>

#include "base/memory.h"

namespace lazuli {

// A buffer's contents in a back end's own memory or form.
class Remote {
 public:
  virtual ~Remote() = default;
  [[nodiscard]] virtual int64_t bytes() const = 0;
  // Waits until it has been computed.
  virtual void download(char* to) const = 0;
  // Whether the host should keep a copy that it has, if that is small.
  [[nodiscard]] virtual bool is_worth_a_copy() const { return true; }
};

// Whoever lends a residence to a run.
class Owner {
 public:
  // Whether nothing but that run can point into its host memory, which may then be freed.
  [[nodiscard]] virtual bool is_private() const = 0;

 protected:
  ~Owner() = default;
};

// A buffer's contents: in host memory, in a remote array, or in both. `host::storage_mutex` guards
// one that several threads can reach.
struct Residence {
  // Indices and labels stay on the host: each step checks them there, and a download would wait.
  static constexpr int64_t kMostBytesKept = 256 << 10;
  memory::Block block;  // Null until the host needs it.
  std::shared_ptr<Remote> remote;
  bool on_host = true;

  [[nodiscard]] bool has_contents() const { return block || remote; }

  char* fetch() {
    if (!on_host) {
      if (!block) block = memory::block(remote->bytes());
      remote->download(block.get());
      on_host = true;
    }
    return block.get();
  }

  // For a write by the host, after a fetch.
  void forget_remote() { remote = nullptr; }

  // Frees host memory that only repeats the remote array. Nothing may point into it.
  void leave_host() {
    if (!remote || (on_host && remote->bytes() <= kMostBytesKept && remote->is_worth_a_copy()))
      return;
    block = nullptr;
    on_host = false;
  }
};

}  // namespace lazuli
