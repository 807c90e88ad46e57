// Finds the compiled form of a trace whose assumptions hold, or compiles one.
#include "runtime/trace_cache.h"

#include <malloc.h>

#include "base/settings.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/piece_cache.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kMaxVariants = 8;
constexpr int64_t kCompilesBetweenTrims = 512;
constexpr size_t kMaxRemembered = 8192;

// The graphs of traces that differ only in their params.
struct Family {
  // The key names them by address. Any program keeps its own.
  std::vector<trace::SignatureRef> signatures;
  std::vector<CompiledRef> variants;
  std::vector<bool> varying;
};

struct Cache {
  host::OuterMutex mutex;
  Lru<Family> families;
  Lru<bool> remembered;  // Digests of traces, to tell an evicted one from a new one.
  int64_t compiles = 0;
  // Threads that miss the same family take turns, so it is compiled once, and no others wait.
  std::unordered_map<uint64_t, std::weak_ptr<host::OuterMutex>> turns;
};

Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

Words key_of(const trace::Trace& trace) {
  Words key;
  key.reserve(2 + trace.nodes.size() + trace.wiring.size() + trace.slots.size());
  key.push_back(fingerprint());
  trace.append_key(key);
  return key;
}

CompiledRef find_variant(const Words& key, const trace::Trace& trace) {
  static auto& hits = metrics::counter("cache_hits");
  const std::scoped_lock lock(cache().mutex);
  const Family* family = cache().families.find(key);
  // The oldest first: a later, more general one may round the same step differently.
  for (int i = 0; family != nullptr && i < length(family->variants); ++i) {
    if (!family->variants[i]->assumptions.hold(trace.params)) continue;
    ++hits;
    return family->variants[i];
  }
  return nullptr;
}

std::shared_ptr<host::OuterMutex> turn_for(const Words& key) {
  const std::scoped_lock lock(cache().mutex);
  std::erase_if(cache().turns, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<host::OuterMutex>& known = cache().turns[HashWords()(key)];
  std::shared_ptr<host::OuterMutex> turn = known.lock();
  if (!turn) known = turn = std::make_shared<host::OuterMutex>();
  return turn;
}

// The family as it is to be with one more variant.
Family widened(const Words& key, const trace::Trace& trace) {
  const std::scoped_lock lock(cache().mutex);
  Family family;
  if (const Family* found = cache().families.find(key)) {
    family = *found;
    family.varying.resize(trace.params.size());
    for (const auto& [param, word] : family.variants.back()->assumptions.fixed) {
      if (trace.params[param] != word) family.varying[param] = true;
    }
    if (family.variants.size() == kMaxVariants) family.variants.erase(family.variants.begin());
  }
  return family;
}

}  // namespace

CompiledRef find_or_compile(const trace::Trace& trace) {
  static auto& evictions = metrics::counter("cache_evictions");
  static auto& time = metrics::timer("cache_lookup");
  if (settings::backend.number() == settings::kAten) return replayed();
  std::optional<metrics::Stopwatch> stopwatch(std::in_place, time);
  const Words key = key_of(trace);
  if (CompiledRef found = find_variant(key, trace)) return found;
  stopwatch.reset();

  const std::shared_ptr<host::OuterMutex> turn = turn_for(key);
  const std::scoped_lock my_turn(*turn);
  if (CompiledRef found = find_variant(key, trace)) return found;
  Family family = widened(key, trace);
  const std::shared_ptr<Compiled> compiled = compile(trace, family.varying);
  for (int i = 0; compiled->stages.empty() && i < length(trace.nodes); ++i)
    family.signatures.push_back(trace.nodes[i].signature);
  const std::array digest{compiled->settings, static_cast<int64_t>(trace.digest())};
  Cache& c = cache();
  const std::scoped_lock lock(c.mutex);
  compiled->was_evicted = family.variants.empty() && c.remembered.find(digest) != nullptr;
  c.remembered.put(digest, true);
  c.remembered.trim(kMaxRemembered);
  family.variants.push_back(compiled);
  size_t bytes = key.size() * sizeof(int64_t);
  for (const CompiledRef& variant : family.variants) bytes += variant->bytes();
  c.families.put(key, std::move(family), bytes);
  evictions += c.families.trim(settings::cache_size.number(), settings::cache_bytes.number());
  // Entries land in the holes that freed tensors leave, and keep malloc from using those again.
  if (++c.compiles % kCompilesBetweenTrims == 0) malloc_trim(0);
  return compiled;
}

CompiledRef find_if_compiled(const trace::Trace& trace) {
  const CompiledRef found = find_variant(key_of(trace), trace);
  return found ? found : uncompiled();
}

void clear_trace_cache() {
  const std::scoped_lock lock(cache().mutex);
  cache().families.trim(0);
  cache().remembered.trim(0);
  piece_cache::clear();
}

}  // namespace lazuli::runtime
