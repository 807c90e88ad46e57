#include "cpu/kernel_cache.h"

#include <mutex>

#include "base/settings.h"
#include "cpu/codegen/jit.h"
#include "cpu/disk_cache.h"
#include "cpu/exec/team.h"
#include "observe/metrics.h"

namespace lazuli::cpu {
namespace {

struct Loaded {
  std::weak_ptr<void> code;
  int64_t identity = 0;
  size_t bytes = 0;
};

struct Table {
  std::mutex mutex;
  std::unordered_map<Words, Loaded, HashWords> kernels;
  int64_t identities = 0;
  // Kernels outlive their executables for a while: the next shape will want them again.
  Lru<std::shared_ptr<void>> recent;
};

constexpr size_t kRecentKernels = 256;
// The disk cache is measured again after this share of its bound has been written.
constexpr int64_t kTrimsPerBound = 16;

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

std::string object_for(const Words& key, const KernelSpec& spec, const Target& target) {
  static auto& compiled = metrics::counter("kernels_compiled");
  static std::atomic<int64_t> since_trim = INT64_MAX / 2;
  const std::string disk_key =
      target.cpu + target.features +
      std::string(reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t));
  if (std::optional<std::string> object = disk_cache::read(disk_key)) return *object;
  static auto& time = metrics::timer("kernel_compile");
  const int64_t start = metrics::now_ns();
  std::string object = compile_kernel(spec, target, Code::Object);
  time.add(metrics::now_ns() - start);
  ++compiled;
  if (settings::cache_read_only) return object;
  disk_cache::write(disk_key, object);
  since_trim += std::ssize(object);
  if (since_trim > settings::disk_cache_bytes.number() / kTrimsPerBound) {
    since_trim = 0;
    disk_cache::trim(settings::disk_cache_bytes.number());
  }
  return object;
}

}  // namespace

int KernelSet::request(KernelSpec spec) {
  key_.assign(1, target_.vector_bytes);
  append_key(spec, key_);
  const auto [entry, is_new] = numbers_.try_emplace(key_, length(specs_));
  if (is_new) specs_.push_back(std::move(spec));
  return entry->second;
}

void KernelSet::load(int threads) {
  code_.resize(specs_.size());
  identities_.resize(specs_.size());
  Table& t = table();
  // Held throughout, so that threads which want the same kernels compile them once.
  const std::scoped_lock lock(t.mutex);
  std::vector<const std::pair<const Words, int>*> missing;
  for (const auto& entry : numbers_) {
    code_[entry.second] = t.kernels[entry.first].code.lock();
    if (!code_[entry.second]) missing.push_back(&entry);
  }
  std::vector<std::string> objects(missing.size());
  Team::gather(std::min(threads, length(missing)), [&](Team& team) {
    team.run(length(missing), [&](int64_t i, int /*thread*/) {
      objects[i] = object_for(missing[i]->first, specs_[missing[i]->second], target_);
    });
  });
  for (int i = 0; i < length(missing); ++i) {
    const auto& [key, number] = *missing[i];
    code_[number] = load_object(objects[i]);
    t.kernels[key] = {code_[number], ++t.identities, objects[i].size()};
  }
  for (const auto& [key, number] : numbers_) {
    const Loaded& loaded = t.kernels[key];
    identities_[number] = loaded.identity;
    bytes_ += loaded.bytes;
    t.recent.put(std::array{loaded.identity}, code_[number]);
  }
  if (t.recent.trim(kRecentKernels) > 0) {
    std::erase_if(t.kernels, [](const auto& entry) { return entry.second.code.expired(); });
  }
  static auto& resident = metrics::counter("kernels_resident");
  resident = std::ssize(t.kernels);
  numbers_ = decltype(numbers_)();
  specs_ = decltype(specs_)();
}

}  // namespace lazuli::cpu
