#include "runtime/piece_cache.h"

#include <unordered_map>

namespace lazuli::runtime::piece_cache {
namespace {

struct Table {
  std::mutex mutex;
  std::unordered_multimap<Words, std::weak_ptr<const Program>, HashWords, EqualWords> programs;
  size_t next_sweep = 0;
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

}  // namespace

ProgramRef find(DimsRef key, std::span<const ir::Word> params) {
  const std::scoped_lock lock(table().mutex);
  for (auto [entry, end] = table().programs.equal_range(key); entry != end; ++entry) {
    ProgramRef program = entry->second.lock();
    if (program && program->assumptions.hold(params)) return program;
  }
  return nullptr;
}

void add(DimsRef key, const ProgramRef& program) {
  Table& t = table();
  const std::scoped_lock lock(t.mutex);
  t.programs.emplace(Words(key.begin(), key.end()), program);
  if (t.programs.size() < t.next_sweep) return;
  std::erase_if(t.programs, [](const auto& entry) { return entry.second.expired(); });
  t.next_sweep = t.programs.size() + t.programs.size() / 2;
}

void clear() {
  const std::scoped_lock lock(table().mutex);
  table().programs.clear();
}

}  // namespace lazuli::runtime::piece_cache
