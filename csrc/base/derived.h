#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>

#include "base/lru.h"
#include "base/memory.h"

namespace lazuli {

// Data computed from one version of a buffer, such as packed weights. Its owner drops it at a
// write.
class Derived {
 public:
  // The bytes of the buffer that something is made from.
  struct Source {
    int64_t begin, end;
  };

  // What `make` returns for this recipe; or null at the first request, since a buffer that is asked
  // for once and then written, as in training, is not worth a second copy.
  // Recipes for different types of data must differ.
  template <class Make>
  auto get(DimsRef recipe, Source source, Make&& make) -> decltype(make()) {
    plain_reads_ = 0;
    std::unique_lock lock(mutex_);
    Entry* found = entries_.find(recipe);
    if (found == nullptr) {
      found = &entries_.put(recipe, {source});
      entries_.trim(kMaxRecipes);
    }
    if (found->data)
      return std::static_pointer_cast<typename decltype(make())::element_type>(found->data);
    if (++found->requests < requests_needed_) return nullptr;
    make_room(source);
    lock.unlock();
    auto made = make();
    lock.lock();
    entries_.put(recipe, {source, made});
    return made;
  }

  // Notes a run that reads the buffer as it is. If those are the rule, as in generating text token
  // by token, the odd run that wants derived data is not worth a second copy.
  void note_plain_read() {
    if (++plain_reads_ != 2) return;
    const std::scoped_lock lock(mutex_);
    entries_.trim(0);
  }

  // What serves those very runs, and so goes only at a write.
  Derived& of_plain_reads() {
    const std::scoped_lock lock(mutex_);
    if (!of_plain_reads_) of_plain_reads_ = std::make_unique<Derived>();
    return *of_plain_reads_;
  }

  // Notes that derived data had replaced the contents, which were then needed. Each time it waits
  // longer before it makes any again, so that readers who take turns do not convert back and forth.
  void withdraw() {
    constexpr int64_t kMostRequestsNeeded = 128;
    const std::scoped_lock lock(mutex_);
    entries_.trim(0);
    requests_needed_ = std::min(4 * requests_needed_, kMostRequestsNeeded);
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    entries_.trim(0);
    if (of_plain_reads_) of_plain_reads_->clear();
  }

 private:
  struct Entry {
    Source source;
    std::shared_ptr<void> data;
    int64_t requests = 0;
  };

  // One other form of the same bytes stays: a frozen layer is read one way in each pass.
  void make_room(Source source) {
    int others = 0;
    entries_.erase_if([&](const Entry& entry) {
      return entry.data && entry.source.begin < source.end && source.begin < entry.source.end &&
             ++others > 1;
    });
  }

  // Several weights may be views of one buffer, as in a flattened LSTM or a mapped checkpoint.
  static constexpr size_t kMaxRecipes = 1024;
  std::mutex mutex_;
  Lru<Entry> entries_;
  std::unique_ptr<Derived> of_plain_reads_;
  int64_t requests_needed_ = 2;
  std::atomic<int64_t> plain_reads_ = 0;  // Since the last request.
};

}  // namespace lazuli
