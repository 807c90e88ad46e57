#pragma once

#include <memory>

namespace lazuli {

// An array in a back end's own memory.
class Remote {
 public:
  virtual ~Remote() = default;
  // Waits until it has been computed.
  virtual void download(char* to) const = 0;
};

// Where a buffer's contents are: in its host memory, in a remote array, or in both.
struct Residence {
  std::shared_ptr<Remote> remote;
  bool on_host = true;

  void fetch(char* host) {
    if (on_host) return;
    remote->download(host);
    on_host = true;
  }

  // For a write by the host.
  void forget_remote() { *this = {}; }
};

}  // namespace lazuli
