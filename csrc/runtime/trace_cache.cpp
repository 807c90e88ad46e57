// Finds the compiled form of a trace whose assumptions hold, or compiles one.
#include "runtime/trace_cache.h"

#include <malloc.h>

#include "base/settings.h"
#include "observe/host.h"
#include "observe/metrics.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kMaxVariants = 8;
constexpr int64_t kCompilesBetweenTrims = 128;
constexpr size_t kMaxRemembered = 8192;

// The graphs of traces that differ only in their params.
struct Family {
  std::vector<trace::SignatureRef> signatures;  // The key names them by address.
  std::vector<CompiledRef> variants;
  std::vector<bool> varying;
};

struct Cache {
  host::OuterMutex mutex;
  Lru<Family> families;
  Lru<bool> remembered;  // Digests of traces, to tell an evicted one from a new one.
  int64_t compiles = 0;
};

Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

}  // namespace

CompiledRef find_or_compile(const trace::Trace& trace) {
  static auto& hits = metrics::counter("cache_hits");
  static auto& evictions = metrics::counter("cache_evictions");
  static auto& time = metrics::timer("cache_lookup");
  if (settings::backend.number() == settings::kAten) return replayed();
  std::optional<metrics::Stopwatch> stopwatch(std::in_place, time);
  Words key{fingerprint()};
  trace.append_key(key);

  Cache& c = cache();
  const std::scoped_lock lock(c.mutex);
  Family family;
  if (const Family* found = c.families.find(key)) {
    // The oldest first: a later, more general one may round the same step differently.
    for (const CompiledRef& variant : found->variants) {
      if (!variant->assumptions.hold(trace.params)) continue;
      ++hits;
      return variant;
    }
    family = *found;
    family.varying.resize(trace.params.size());
    for (const auto& [param, word] : family.variants.back()->assumptions.fixed) {
      if (trace.params[param] != word) family.varying[param] = true;
    }
    if (family.variants.size() == kMaxVariants) family.variants.erase(family.variants.begin());
  } else {
    for (const trace::Trace::Node& node : trace.nodes) family.signatures.push_back(node.signature);
  }
  stopwatch.reset();
  const std::shared_ptr<Compiled> compiled = compile(trace, family.varying);
  const std::array digest{compiled->settings, static_cast<int64_t>(trace.digest())};
  compiled->was_evicted = family.variants.empty() && c.remembered.find(digest) != nullptr;
  c.remembered.put(digest, true);
  c.remembered.trim(kMaxRemembered);
  family.variants.push_back(compiled);
  size_t bytes = key.size() * sizeof(int64_t);
  for (const CompiledRef& variant : family.variants)
    bytes += variant->executable ? variant->executable->bytes() : 0;
  c.families.put(key, std::move(family), bytes);
  evictions += c.families.trim(settings::cache_size.number(), settings::cache_bytes.number());
  // Entries land in the holes that freed tensors leave, and keep malloc from using those again.
  if (++c.compiles % kCompilesBetweenTrims == 0) malloc_trim(0);
  return compiled;
}

CompiledRef find_if_compiled(const trace::Trace& trace) {
  static auto& hits = metrics::counter("cache_hits");
  Words key{fingerprint()};
  trace.append_key(key);
  const std::scoped_lock lock(cache().mutex);
  const Family* family = cache().families.find(key);
  for (int i = 0; family != nullptr && i < length(family->variants); ++i) {
    if (!family->variants[i]->assumptions.hold(trace.params)) continue;
    ++hits;
    return family->variants[i];
  }
  return uncompiled();
}

void clear_trace_cache() {
  const std::scoped_lock lock(cache().mutex);
  cache().families.trim(0);
  cache().remembered.trim(0);
}

}  // namespace lazuli::runtime
