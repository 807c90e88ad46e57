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

// Threads that want the same kernel wait for one of them to make it, and no others wait.
struct Loaded {
  std::mutex making;
  executor::Code code;
  size_t bytes = 0;
};

struct Resident {
  std::mutex mutex;
  std::unordered_map<Words, std::weak_ptr<Loaded>, HashWords> kernels;
  // Kernels outlive their executables for a while: the next shape will want them again.
  Lru<std::shared_ptr<Loaded>> recent;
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
  static auto& count = metrics::counter("kernels_resident");
  const auto features = static_cast<int64_t>(std::hash<std::string>()(target.features));
  std::vector<Words> keys;
  std::vector<std::shared_ptr<Loaded>> kernels;
  {
    Resident& r = resident();
    const std::scoped_lock lock(r.mutex);
    for (const KernelTable::Entry& entry : table.entries()) {
      Words& key = keys.emplace_back(entry.key);
      key.insert(key.end(), {features, target.vector_bytes, target.vector_math ? 1 : 0});
      std::weak_ptr<Loaded>& known = r.kernels[key];
      std::shared_ptr<Loaded>& kernel = kernels.emplace_back(known.lock());
      if (!kernel) known = kernel = std::make_shared<Loaded>();
      r.recent.put(std::array{reinterpret_cast<int64_t>(kernel.get())}, kernel);
    }
    if (r.recent.trim(kRecentKernels) > 0)
      std::erase_if(r.kernels, [](const auto& entry) { return entry.second.expired(); });
    count = std::ssize(r.kernels);
  }
  std::vector<int> missing;
  for (int i = 0; i < length(kernels); ++i) {
    const std::unique_lock lock(kernels[i]->making, std::try_to_lock);
    if (!lock || !kernels[i]->code) missing.push_back(i);
  }
  const auto make = [&](int64_t task) {
    const int i = missing[task];
    Loaded& kernel = *kernels[i];
    const std::scoped_lock lock(kernel.making);
    if (kernel.code) return;
    const plan::Image image = image_for(keys[i], table.entries()[i].spec, target);
    kernel.bytes = image.bytes.size();
    kernel.code = executor::load(image);
  };
  executor::in_parallel(target.threads, length(missing), make);
  LoadedKernels loaded;
  for (const std::shared_ptr<Loaded>& kernel : kernels) {
    loaded.code.emplace_back(kernel, kernel->code.get());
    loaded.bytes += kernel->bytes;
  }
  return loaded;
}

}  // namespace lazuli::cpu
