#pragma once

#include <memory>
#include <mutex>

#include "base/lru.h"
#include "base/memory.h"

namespace lazuli {

// Data computed from one version of a buffer, such as packed weights. Its owner drops it at a
// write.
class Derived {
 public:
  // What `make` returns for this recipe; or null at the first request, since a buffer that is asked
  // for once and then written, as in training, is not worth a second copy.
  template <class Make>
  std::shared_ptr<char> get(DimsRef recipe, Make&& make) {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<char>* found = entries_.find(recipe);
    if (found == nullptr) {
      entries_.put(recipe, nullptr);
      entries_.trim(kMaxRecipes);
      return nullptr;
    }
    if (*found) return *found;
    lock.unlock();
    std::shared_ptr<char> made = make();
    lock.lock();
    return entries_.put(recipe, std::move(made));
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    entries_.trim(0);
  }

 private:
  // Several weights may be views of one buffer, as in a flattened LSTM or a mapped checkpoint.
  static constexpr size_t kMaxRecipes = 1024;
  std::mutex mutex_;
  Lru<std::shared_ptr<char>> entries_;
};

}  // namespace lazuli
