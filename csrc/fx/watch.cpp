// Notices writes to a CPU tensor's storage, so that its packed form is never stale.
#include "fx/watch.h"

#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <sys/stat.h>
#include <torch/csrc/autograd/variable.h>

#include <map>

#include "base/fork.h"
#include "fx/sample.h"
#include "trace/versions.h"

namespace lazuli::fx {
namespace {

namespace cow = c10::impl::cow;
namespace versions = trace::versions;

// It also keeps the storage's own address from being reused.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

struct Watched {
  WeakStorage storage;
  const void* data;
  int64_t file_time = 0;
  // Whoever has the address can write unseen, for as long as the memory stays where it is.
  bool is_exposed = false;
  bool has_hook = false;   // The hook that the storage has, if any, is ours.
  bool was_alone = false;  // It has been without aliases since that hook was set.
  std::shared_ptr<Derived> derived;
  // For an address that was taken before the hook was set. By each weight's first byte and size.
  std::map<std::pair<int64_t, int64_t>, Sample> samples;

  void forget_contents() {
    derived = nullptr;
    samples.clear();
  }
};

ForkSafeMutex watch_mutex;

struct Table {
  std::unordered_map<const c10::StorageImpl*, Watched> watched;
  // Mapped files whose slices are watched. Each was hooked once.
  std::unordered_map<const c10::StorageImpl*, WeakStorage> files;
  c10::DeleterFnPtr slice_deleter = nullptr;
};

Table& table() {
  static auto* const instance = new Table;
  return *instance;
}

// Any thread may come here, several at once, and from inside a parallel loop.
void before_write(c10::StorageImpl* storage) {
  const bool exposes = hands_out_address();
  const std::scoped_lock lock(watch_mutex);
  const auto found = table().watched.find(storage);
  if (found == table().watched.end()) return;
  found->second.forget_contents();
  found->second.is_exposed |= exposes;
}

c10::StorageImpl* sliced_from(const c10::StorageImpl& storage) {
  const c10::DataPtr& memory = storage.data_ptr();
  if (memory.get_deleter() != table().slice_deleter) return nullptr;
  return static_cast<c10::StorageImpl*>(memory.get_context());
}

bool is_private_file(const c10::StorageImpl& storage) {
  const at::MapAllocator* file = at::MapAllocator::fromDataPtr(storage.data_ptr());
  return file != nullptr &&
         (file->flags() & (at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM)) == 0;
}

// Whether nothing has reached the file since a slice of it was first watched. A slice that is cut
// later may overlap that one.
bool is_left_alone(c10::StorageImpl& file) {
  if (table().files.contains(&file)) return versions::has_write_hook(file);
  if (versions::has_write_hook(file)) return false;
  versions::set_write_hook(file, &before_write);
  table().files.emplace(&file, c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&file));
  return true;
}

// Whether PyTorch made the memory for this process: not NumPy's, and not shared.
bool is_own_memory(const c10::StorageImpl& storage) {
  const c10::DataPtr& memory = storage.data_ptr();
  if (cow::is_cow_data_ptr(memory)) return false;  // A lazy clone takes the hook for itself.
  if (storage.resizable()) return cow::has_simple_data_ptr(storage);
  if (c10::StorageImpl* whole = sliced_from(storage))
    return is_private_file(*whole) && is_left_alone(*whole);
  return memory.get_deleter() == c10::GetCPUAllocator()->raw_deleter() || is_private_file(storage);
}

size_t python_references(auto& object) {
  return object.pyobj_slot()->load_pyobj() != nullptr ? 1 : 0;
}

// One call's look at its weights. The lock is held.
class Inspection {
 public:
  explicit Inspection(std::span<const at::Tensor> inputs) : inputs_(inputs) {}

  std::shared_ptr<Derived> derived_from(const at::Tensor& weight, bool frozen) {
    if (!weight.is_cpu()) return nullptr;
    c10::StorageImpl& storage = *weight.storage().unsafeGetStorageImpl();
    Watched& watched = entry_for(weight.storage());
    if (const int64_t time = file_time(storage); std::exchange(watched.file_time, time) != time)
      watched.forget_contents();
    const bool is_seen = versions::kHasWriteHooks<> && is_own_memory(storage) &&
                         is_hooked(storage, watched) && !watched.is_exposed &&
                         is_alone(weight.storage(), watched);
    if (is_seen && !sample_holds(weight, watched) && !frozen) {
      watched.forget_contents();
      watched.is_exposed = true;
      return nullptr;
    }
    if (!is_seen && !frozen) return nullptr;
    if (!watched.derived) watched.derived = std::make_shared<Derived>();
    return watched.derived;
  }

 private:
  static Watched& entry_for(const c10::Storage& storage) {
    auto& all = table().watched;
    const auto found = all.find(storage.unsafeGetStorageImpl());
    if (found != all.end() && found->second.data == storage.data()) return found->second;
    const Watched fresh{storage.getWeakStorageImpl(), storage.data()};
    return all.insert_or_assign(storage.unsafeGetStorageImpl(), fresh).first->second;
  }

  static bool is_hooked(c10::StorageImpl& storage, Watched& watched) {
    if (versions::has_write_hook(storage)) return watched.has_hook;
    watched.forget_contents();
    versions::set_write_hook(storage, &before_write);
    watched.was_alone = false;
    return watched.has_hook = true;
  }

  // It need be found so only once: making an alias that can write unseen sets the hook off.
  bool is_alone(const c10::Storage& storage, Watched& watched) {
    if (watched.was_alone) return true;
    if (has_aliases(storage)) return false;
    watched.forget_contents();
    return watched.was_alone = true;
  }

  // Whether anything unknown refers to the storage or to a tensor on it. A DLPack capsule, a NumPy
  // array and a slice of the storage all do, and look like any other reference.
  bool has_aliases(const c10::Storage& storage) {
    if (known_.empty()) count_references();
    const References& tensors = known_[storage.unsafeGetStorageImpl()];
    const size_t holders = tensors.size() + python_references(*storage.unsafeGetStorageImpl());
    return storage.use_count() > holders || std::ranges::any_of(tensors, [](const auto& entry) {
             const auto& [tensor, references] = entry;
             const size_t accumulators =
                 torch::autograd::impl::try_get_grad_accumulator(*tensor) ? 1 : 0;
             return tensor->use_count() >
                    references + accumulators + python_references(*tensor->unsafeGetTensorImpl());
           });
  }

  void count_references() {
    for (const at::TensorBase& input : inputs_) {
      if (!input.has_storage()) continue;
      References& tensors = known_[input.storage().unsafeGetStorageImpl()];
      const auto count = [&](const at::TensorBase& tensor) {
        const auto found = std::ranges::find_if(
            tensors, [&](const auto& entry) { return entry.first->is_same(tensor); });
        return ++(found != tensors.end() ? *found : tensors.emplace_back(&tensor, 0)).second;
      };
      if (count(input) == 1 && input.is_view() && input._base().is_alias_of(input))
        count(input._base());
    }
  }

  static bool sample_holds(const at::Tensor& weight, Watched& watched) {
    const int64_t begin = weight.storage_offset() * weight.element_size();
    const int64_t bytes = span_of(weight.sizes(), weight.strides()) * weight.element_size();
    const std::span memory(static_cast<const char*>(watched.data) + begin, bytes);
    return watched.samples.try_emplace({begin, bytes}, memory).first->second.holds();
  }

  // When the file was last written that the storage maps, or 0. A private mapping shows such
  // writes.
  int64_t file_time(const c10::StorageImpl& storage) {
    const c10::StorageImpl* whole = sliced_from(storage);
    const at::MapAllocator* file =
        at::MapAllocator::fromDataPtr((whole != nullptr ? *whole : storage).data_ptr());
    if (file == nullptr) return 0;
    const auto [entry, is_new] = file_times_.try_emplace(file, 0);
    if (struct stat status{}; is_new && stat(file->filename(), &status) == 0)
      entry->second = status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec;
    return entry->second;
  }

  // The tensors on a storage, each with the number of references that the inputs account for.
  using References = std::vector<std::pair<const at::TensorBase*, size_t>>;
  std::span<const at::Tensor> inputs_;
  std::unordered_map<const c10::StorageImpl*, References> known_;
  std::map<const at::MapAllocator*, int64_t> file_times_;
};

}  // namespace

void recognize_slices(const c10::Storage& example) {
  table().slice_deleter = example.data_ptr().get_deleter();
}

Small<std::shared_ptr<Derived>, 0> watch(std::span<const at::Tensor> inputs,
                                         std::span<const Weight> weights) {
  Small<std::shared_ptr<Derived>, 0> derived;
  derived.reserve(weights.size());
  Inspection inspection(inputs);
  const std::scoped_lock lock(watch_mutex);
  for (const auto& [input, frozen] : weights)
    derived.push_back(inspection.derived_from(inputs[input], frozen));
  return derived;
}

void forget_dead_storages() {
  const std::scoped_lock lock(watch_mutex);
  std::erase_if(table().watched, [](const auto& entry) { return entry.second.storage.expired(); });
  std::erase_if(table().files, [](const auto& entry) { return entry.second.expired(); });
}

}  // namespace lazuli::fx
