#include "packager/targets.h"

#include "base/text.h"
#include "cpu/jit/host.h"
#include "package/processor.h"

namespace lazuli::packager {
namespace {

using Names = std::vector<std::string>;

struct Level {
  std::string name, architecture;
  std::string tuned_for;
  int64_t l2_bytes;  // The smaller size among its common processors.
  Names features;    // With those of the levels before it. package/processor.cpp has to know each.
  Names extensions;
};

// clang-format off
const std::vector<Level>& levels() {
  static const std::vector<Level> table{
    {"x86-64", "x86_64", "generic", 256 << 10, {"sse2"}},
    {"x86-64-v2", "x86_64", "x86-64-v2", 256 << 10, {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"}},
    {"x86-64-v3", "x86_64", "x86-64-v3", 512 << 10, {"avx", "avx2", "fma", "f16c", "bmi", "bmi2"},
     {"avxvnni"}},
    {"x86-64-v4", "x86_64", "x86-64-v4", 1 << 20,
     {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}, {"avx512vnni", "avx512bf16"}},
    {"aarch64", "aarch64", "generic", 512 << 10, {"neon"}, {"dotprod"}},
  };
  return table;
}
// clang-format on

const Level& named_level(const std::string& name) {
  Names known{"host"};
  for (const Level& level : levels()) {
    if (level.name == name) return level;
    known.push_back(level.name);
  }
  throw std::invalid_argument(
      str("a package has no target '", name, "'; the targets are: ", join(known, ", ")));
}

Candidate candidate_for(const Level& level, int extensions) {
  package::Variant variant{level.name, level.architecture};
  for (const Level& earlier : std::span(levels().data(), &level + 1)) {
    if (earlier.architecture != level.architecture) continue;
    variant.features.insert(variant.features.end(), earlier.features.begin(),
                            earlier.features.end());
  }
  for (const std::string& extension : std::span(level.extensions).first(extensions)) {
    variant.name += "+" + extension;
    variant.features.push_back(extension);
  }
  loops::Target target = cpu::with_features(variant.features);
  target.architecture = level.architecture;
  target.cpu = level.tuned_for;
  target.l2_bytes = level.l2_bytes;
  return {std::move(variant), std::move(target)};
}

const Level& level_of(const loops::Target& host) {
  return *std::find_if(levels().rbegin(), levels().rend(), [&](const Level& level) {
    const Candidate baseline = candidate_for(level, 0);
    return lacking_for(baseline.variant).empty() &&
           baseline.target.vector_bytes <= host.vector_bytes;
  });
}

}  // namespace

void check_target(const std::string& name) { candidates_for(name, {}); }

std::vector<Candidate> candidates_for(const std::string& name, const Options& options) {
  const loops::Target& host = cpu::host(options.vector_bits);
  const bool is_host = name == "host";
  const Level& level = is_host ? level_of(host) : named_level(name);
  std::vector<Candidate> candidates;
  for (int extensions = 0; extensions <= length(level.extensions); ++extensions) {
    Candidate candidate = candidate_for(level, extensions);
    candidate.target.threads = options.threads;
    candidate.target.allows_winograd = options.winograd;
    if (is_host) {
      if (!lacking_for(candidate.variant).empty()) break;
      candidate.target.cpu = host.cpu;
      candidate.target.l2_bytes = host.l2_bytes;
    }
    candidates.push_back(std::move(candidate));
  }
  return candidates;
}

loops::Target imitation_of(loops::Target target, const Options& options) {
  const loops::Target& host = cpu::host(options.vector_bits);
  target.architecture = host.architecture;
  target.cpu = host.cpu;
  target.features = host.features;
  return target;
}

}  // namespace lazuli::packager
