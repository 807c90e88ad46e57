// Adds up laps by kind, operator and line.
#include "runtime/ledger.h"

#include <map>

#include "base/fork.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/event.h"

namespace lazuli::runtime::ledger {
namespace {

// An operator takes some microseconds to reach the recorder, and a few hundred through the deepest
// stacks of modules. Whatever takes longer is other work, such as loading a batch.
constexpr int64_t kShortestPauseNs = 1'000'000;

std::atomic<int64_t> lap_start_ns = 0;
// Every operator adds to these, so they take no lock.
std::atomic<int64_t> recording_ns = 0;
std::atomic<int64_t> watching_ns = 0;

ForkSafeMutex book_mutex;

struct Book {
  std::map<std::tuple<Kind, std::string, const Source*>, std::pair<int64_t, int64_t>> totals;
};

Book& book() {
  static auto* const instance = new Book;
  return *instance;
}

// Another thread's run may have moved the start beyond the present.
int64_t lap() {
  const int64_t now = metrics::now_ns();
  return std::max<int64_t>(now - lap_start_ns.exchange(now), 0);
}

void enter(Kind kind, std::string_view name, const Source* source, int64_t nanoseconds) {
  if (kind == Recording || kind == Watching) {
    (kind == Recording ? recording_ns : watching_ns) += nanoseconds;
    return;
  }
  const std::scoped_lock lock(book_mutex);
  auto& [count, total] = book().totals[{kind, std::string(name), source}];
  ++count;
  total += nanoseconds;
}

}  // namespace

const Source* reach_line() {
  if (!is_watched()) return nullptr;
  const int64_t python = lap();
  const Source* source = host::source(true);
  enter(python < kShortestPauseNs ? Recording : Pause, {}, source, python);
  end_lap(Watching);
  return source;
}

void end_lap(Kind kind, std::string_view name, const Source* source) {
  if (is_watched()) enter(kind, name, source, lap());
}

void skip(int64_t nanoseconds) {
  if (is_watched()) lap_start_ns += nanoseconds;
}

std::vector<Entry> take() {
  std::vector<Entry> entries{{Recording, "", nullptr, 0, recording_ns.exchange(0)},
                             {Watching, "", nullptr, 0, watching_ns.exchange(0)}};
  const std::scoped_lock lock(book_mutex);
  for (const auto& [key, total] : std::exchange(book().totals, {})) {
    const auto& [kind, name, source] = key;
    entries.push_back({kind, name, source, total.first, total.second});
  }
  return entries;
}

}  // namespace lazuli::runtime::ledger
