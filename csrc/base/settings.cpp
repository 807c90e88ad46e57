// The table of settings, with their defaults. src/_lazuli/settings.py parses what users type.
#include "base/settings.h"

#include <cstdlib>
#include <mutex>
#include <stdexcept>

#include "base/dims.h"
#include "base/text.h"

namespace lazuli::settings {
namespace {

using Kind = Setting::Kind;

std::mutex text_mutex;

std::vector<Setting*>& table() {
  static std::vector<Setting*> rows;
  return rows;
}

std::string default_cache_dir() {
  const char* xdg = std::getenv("XDG_CACHE_HOME");
  if (xdg != nullptr && xdg[0] == '/') return str(xdg, "/lazuli");
  const char* home = std::getenv("HOME");
  return home != nullptr && home[0] == '/' ? str(home, "/.cache/lazuli") : "";
}

}  // namespace

Setting::Setting(const char* name, Kind kind, const std::string& initial, const char* help,
                 std::vector<std::string> choices)
    : name(name), kind(kind), help(help), choices_(std::move(choices)) {
  set(initial);
  table().push_back(this);
}

void Setting::set(const std::string& text) {
  int64_t number = text.empty() ? 0 : 1;
  if (kind == Kind::Flag || kind == Kind::Count) number = std::stoll(text);
  if (kind == Kind::Choice) {
    number = std::ranges::find(choices_, text) - choices_.begin();
    if (number == length(choices_)) {
      throw std::invalid_argument(
          str("the setting ", name, " cannot be '", text, "': use one of ", join(choices_, ", ")));
    }
  }
  const std::scoped_lock lock(text_mutex);
  text_ = text;
  number_ = number;
}

std::string Setting::text() const {
  const std::scoped_lock lock(text_mutex);
  return text_;
}

Setting backend("backend", Kind::Choice, "cpu", "What runs a trace.",
                {"cpu", "aten", "interpreter", "xla"});
Setting strict("strict", Kind::Flag, "0", "A fallback raises FallbackError.");
Setting cache_size("cache_size", Kind::Count, "1024", "Compiled traces kept in memory.");
Setting cache_bytes("cache_bytes", Kind::Count, "268435456", "Bytes of compiled traces kept.");
Setting cache_dir("cache_dir", Kind::Path, default_cache_dir(),
                  "The folder of the disk cache; empty turns it off.");
Setting disk_cache_bytes("disk_cache_bytes", Kind::Count, "268435456", "Bound on the disk cache.");
Setting cache_read_only("cache_read_only", Kind::Flag, "0", "Nothing is added to the disk cache.");
Setting max_pending_ops("max_pending_ops", Kind::Count, "20000",
                        "A step ends at this many recorded operators.");
Setting max_pending_bytes("max_pending_bytes", Kind::Count, "1073741824",
                          "A step ends when it keeps this many bytes of dropped tensors alive.");
Setting vector_bits("vector_bits", Kind::Choice, "host", "The widest vectors that kernels use.",
                    {"host", "128", "256", "512"});
Setting winograd("winograd", Kind::Flag, "1", "3x3 convolutions may use Winograd's algorithm.");
Setting dropout("dropout", Kind::Choice, "eager", "Masks are eager's own, or hashed in the kernel.",
                {"eager", "counter"});
Setting draws("draws", Kind::Choice, "auto",
              "Random numbers are eager's own, or hashed in the step, as on an accelerator.",
              {"auto", "eager", "counter"});
Setting debug("debug", Kind::Count, "0", "1 logs compiles, 2 also graphs, 3 plans, 4 loops.");
Setting time_operators("time_operators", Kind::Flag, "0", "Time the recording of each operator.");
Setting dump_file("dump_file", Kind::Path, "", "Each graph that runs is appended to this file.");
Setting dump_format("dump_format", Kind::Choice, "text", "The notation of dumped graphs.",
                    {"text", "dot", "stablehlo"});
Setting dump_distinct("dump_distinct", Kind::Flag, "0", "Dump a graph only the first time.");
Setting dump_detail("dump_detail", Kind::Choice, "graph", "What is dumped besides the graph.",
                    {"graph", "passes", "loops", "plan", "llvm", "assembly", "all"});

const std::vector<Setting*>& all() { return table(); }

int64_t fingerprint() {
  return backend.number() | vector_bits.number() << 8 | winograd.number() << 16;
}

}  // namespace lazuli::settings
