// Keeps one copy of each line of the user's source that has been noted.
#include "observe/source.h"

#include <mutex>
#include <set>

namespace lazuli {

const Source* Source::interned() const {
  static std::mutex mutex;
  static auto& all = *new std::set<Source>;
  const std::scoped_lock lock(mutex);
  return &*all.insert(*this).first;
}

}  // namespace lazuli
