#include "runtime/trace_cache.h"

#include <ATen/Parallel.h>

#include <iostream>

#include "base/error.h"
#include "base/settings.h"
#include "cpu/compile.h"
#include "ir/interpreter.h"
#include "observe/metrics.h"
#include "passes/passes.h"

namespace lazuli::runtime {
namespace {

constexpr size_t kMaxVariants = 8;

// The graphs of traces that differ only in their params.
struct Family {
  std::vector<trace::SignatureRef> signatures;  // The key names them by address.
  std::vector<CompiledRef> variants;
  std::vector<bool> varying;
};

struct Cache {
  std::mutex mutex;
  Lru<Family> families;
};

Cache& cache() {
  static auto* const instance = new Cache;
  return *instance;
}

lower::Lowered optimized(const trace::Trace& trace, const std::vector<bool>& varying) {
  static auto& time = metrics::counter("lower_ns");
  const metrics::Stopwatch stopwatch(time);
  lower::Lowered lowered = lower::lower(trace, varying);
  passes::optimize(lowered.graph);
  return lowered;
}

CompiledRef compile(const trace::Trace& trace, const std::vector<bool>& varying) {
  static auto& time = metrics::counter("compile_ns");
  static auto& traces_compiled = metrics::counter("traces_compiled");
  const metrics::Stopwatch stopwatch(time);
  ++traces_compiled;
  auto compiled = std::make_shared<Compiled>();
  try {
    lower::Lowered lowered = optimized(trace, varying);
    if (settings::debug.number() >= 2) std::cerr << to_text(lowered.graph);
    const auto width = static_cast<int>(settings::vector_bits.number());
    compiled->executable = settings::backend.number() == settings::kInterpreter
                               ? ir::make_interpreter(std::move(lowered.graph))
                               : cpu::compile(lowered.graph, {width == 0 ? 0 : 64 << width,
                                                              static_cast<bool>(settings::winograd),
                                                              at::get_num_threads()});
    compiled->output_slots = std::move(lowered.output_slots);
    compiled->assumptions = std::move(lowered.assumptions);
  } catch (const InternalError& error) {
    compiled->defect = error.what();  // The user's work is still done, by ATen.
  }
  if (settings::debug) {
    std::cerr << "lazuli: compiled " << trace.nodes.size() << " operators in "
              << static_cast<double>(stopwatch.elapsed()) / 1e6 << " ms\n";
  }
  return compiled;
}

}  // namespace

CompiledRef replayed() {
  static const auto* const none = new CompiledRef(std::make_shared<Compiled>());
  return *none;
}

CompiledRef find_or_compile(const trace::Trace& trace) {
  static auto& hits = metrics::counter("cache_hits");
  static auto& evictions = metrics::counter("cache_evictions");
  if (settings::backend.number() == settings::kAten) return replayed();
  Words key{settings::fingerprint()};
  trace.append_key(key);

  Cache& c = cache();
  const std::scoped_lock lock(c.mutex);
  Family family;
  if (const Family* found = c.families.find(key)) {
    for (const CompiledRef& variant : reversed(found->variants)) {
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
  CompiledRef compiled = family.variants.emplace_back(compile(trace, family.varying));
  size_t bytes = key.size() * sizeof(int64_t);
  for (const CompiledRef& variant : family.variants)
    bytes += variant->executable ? variant->executable->bytes() : 0;
  c.families.put(key, std::move(family), bytes);
  evictions += c.families.trim(settings::cache_size.number(), settings::cache_bytes.number());
  return compiled;
}

std::string graph_text(const trace::Trace& trace) { return to_text(optimized(trace, {}).graph); }

void clear_trace_cache() {
  const std::scoped_lock lock(cache().mutex);
  cache().families.trim(0);
}

}  // namespace lazuli::runtime
