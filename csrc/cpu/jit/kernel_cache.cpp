// The kernels that are in memory, and the way to the disk cache and LLVM for the others.
#include "cpu/jit/kernel_cache.h"

#include <mutex>

#include "base/lru.h"
#include "base/serialize.h"
#include "cpu/jit/disk_cache.h"
#include "cpu/jit/machine.h"
#include "observe/metrics.h"

namespace lazuli::cpu {
namespace {

struct Loaded {
  std::weak_ptr<void> code;
  size_t bytes = 0;
};

struct Resident {
  std::mutex mutex;
  std::unordered_map<Words, Loaded, HashWords> kernels;
  // Kernels outlive their executables for a while: the next shape will want them again.
  Lru<executor::Code> recent;
};

// Several models' worth: a training step of a convolutional one has about 60.
constexpr size_t kRecentKernels = 256;

Resident& resident() {
  static auto* const instance = new Resident;
  return *instance;
}

plan::Image image_for(const Words& key, const KernelSpec& spec, const Target& target) {
  static auto& compiled = metrics::counter("kernels_compiled");
  const std::string disk_key =
      target.cpu + target.features +
      std::string(reinterpret_cast<const char*>(key.data()), key.size() * sizeof(int64_t));
  if (const std::optional<std::string> stored = disk_cache::read(disk_key)) {
    return deserialize<plan::Image>(*stored);
  }
  static auto& time = metrics::timer("kernel_compile");
  const int64_t start = metrics::now_ns();
  plan::Image image = link(compile_kernel(spec, target, Form::Object));
  time.add(metrics::now_ns() - start);
  ++compiled;
  disk_cache::write(disk_key, serialize(image));
  return image;
}

}  // namespace

LoadedKernels load_kernels(const KernelTable& table, const Target& target) {
  LoadedKernels loaded;
  std::vector<Words> keys;
  std::vector<int> missing;
  Resident& r = resident();
  // Held throughout, so that threads which want the same kernels compile them once.
  const std::scoped_lock lock(r.mutex);
  for (const KernelTable::Entry& entry : table.entries()) {
    keys.emplace_back(entry.key).push_back(target.vector_bytes);
    keys.back().push_back(static_cast<int64_t>(target.vector_math));
    loaded.code.push_back(r.kernels[keys.back()].code.lock());
    if (!loaded.code.back()) missing.push_back(length(keys) - 1);
  }
  std::vector<plan::Image> images(missing.size());
  executor::Team::gather(
      executor::openmp_crew(), missing.size() > 1 ? target.threads : 1, [&](executor::Team& team) {
        team.run(team.size(), length(missing), [&](int64_t i, int /*thread*/) {
          images[i] = image_for(keys[missing[i]], table.entries()[missing[i]].spec, target);
        });
      });
  for (int i = 0; i < length(missing); ++i) {
    loaded.code[missing[i]] = executor::load(images[i]);
    r.kernels[keys[missing[i]]] = {loaded.code[missing[i]], images[i].bytes.size()};
  }
  for (int i = 0; i < length(keys); ++i) {
    loaded.bytes += r.kernels[keys[i]].bytes;
    r.recent.put(std::array{reinterpret_cast<int64_t>(loaded.code[i].get())}, loaded.code[i]);
  }
  if (r.recent.trim(kRecentKernels) > 0) {
    std::erase_if(r.kernels, [](const auto& entry) { return entry.second.code.expired(); });
  }
  static auto& count = metrics::counter("kernels_resident");
  count = std::ssize(r.kernels);
  return loaded;
}

}  // namespace lazuli::cpu
