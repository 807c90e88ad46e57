// What PyTorch asks of an accelerator: a guard, streams and events, generators, pinned memory.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/csrc/profiler/stubs/base.h>

#include <chrono>
#include <map>

#include "base/fork.h"
#include "device/capture.h"
#include "device/device.h"
#include "device/step.h"
#include "runtime/execute.h"
#include "trace/versions.h"

namespace lazuli::device {
namespace {

using Clock = std::chrono::steady_clock;

void finish() {
  step::end({runtime::Ending::Sync}, true);
  runtime::wait_for_back_end();
}

// One device with one stream. A timed event waits for the work before it.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::Device getDevice() const override { return the_device(); }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    setDevice(device);
    return the_device();
  }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() <= 0, "there is only one lazuli device, lazuli:0; got ", device);
  }
  void uncheckedSetDevice(c10::Device /*device*/) const noexcept override {}
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  [[nodiscard]] c10::DeviceCapability getDeviceCapability(c10::Device /*device*/) const override {
    c10::DeviceCapability capability;
    auto& types = capability.capability_data.supported_scalar_types;
    types.has_QInt8 = types.has_QUInt8 = types.has_QInt32 = 0;
    types.has_QUInt4x2 = types.has_QUInt2x4 = 0;
    return capability;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device /*device*/) const override { return stream(); }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device /*device*/) const override {
    return stream();
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device /*device*/, int /*priority*/) const override {
    return stream();
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device /*device*/,
                                                    bool /*urgent*/) const override {
    return stream();
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream /*next*/) const override { return stream(); }
  [[nodiscard]] bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { finish(); }
  // Older releases of PyTorch do not ask.
  // NOLINTNEXTLINE(modernize-use-override,clang-diagnostic-inconsistent-missing-override)
  [[nodiscard]] bool isStreamCapturing(const c10::Stream& /*stream*/) const {
    return Recording::active() != nullptr;
  }
  void synchronizeDevice(c10::DeviceIndex /*device*/) const override { finish(); }

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*device*/,
              c10::EventFlag flag) const override {
    // Autograd records events too, without timing; those must not cut the step.
    if (trace::versions::is_timed(flag)) finish();
    if (*event == nullptr) *event = new Clock::time_point;
    *static_cast<Clock::time_point*>(*event) = Clock::now();
  }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { finish(); }
  double elapsedTime(void* start, void* end, c10::DeviceIndex /*device*/) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Clock::time_point*>(end) -
                                                     *static_cast<Clock::time_point*>(start))
        .count();
  }

 private:
  static c10::Stream stream() { return c10::Stream(c10::Stream::DEFAULT, the_device()); }
};

// A CPU generator under the device's name.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(at::Generator cpu)
      : GeneratorImpl(the_device(), c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        cpu(std::move(cpu)) {}

  void set_current_seed(uint64_t seed) override { impl().set_current_seed(seed); }
  void set_offset(uint64_t offset) override { impl().set_offset(offset); }
  [[nodiscard]] uint64_t get_offset() const override { return impl().get_offset(); }
  [[nodiscard]] uint64_t current_seed() const override { return impl().current_seed(); }
  uint64_t seed() override { return impl().seed(); }
  void set_state(const c10::TensorImpl& state) override { impl().set_state(state); }
  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return impl().get_state();
  }

  const at::Generator cpu;

 private:
  [[nodiscard]] GeneratorImpl& impl() const { return *cpu.unsafeGetGeneratorImpl(); }
  [[nodiscard]] GeneratorImpl* clone_impl() const override { return new Generator(cpu.clone()); }
};

ForkSafeMutex pinned_mutex;

// The device reads ordinary memory as fast as any, so pinning only has to be remembered.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(std::max<size_t>(bytes, 1));
    const std::scoped_lock lock(pinned_mutex);
    blocks_[static_cast<char*>(data)] = bytes;
    return {data, data, &release, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t count) const override {
    default_copy_data(to, from, count);
  }

  bool holds(const char* address) {
    const std::scoped_lock lock(pinned_mutex);
    auto block = blocks_.upper_bound(address);
    if (block == blocks_.begin()) return false;
    --block;
    return address == block->first || address < block->first + block->second;
  }

 private:
  static void release(void* data) {
    const std::scoped_lock lock(pinned_mutex);
    instance().blocks_.erase(static_cast<char*>(data));
    c10::free_cpu(data);
  }

  std::map<const char*, size_t> blocks_;
};

// The device works on the CPU, inside ranges that the profiler times already. So an operator has no
// device time to add.
class Profiler final : public torch::profiler::impl::ProfilerStubs {
 public:
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

  void record(c10::DeviceIndex* /*device*/, Event* /*event*/, int64_t* /*ns*/) const override {}
  float elapsed(const Event* /*start*/, const Event* /*end*/) const override { return 0; }
  void mark(const char* /*name*/) const override {}
  void rangePush(const char* /*name*/) const override {}
  void rangePop() const override {}
  [[nodiscard]] bool enabled() const override { return true; }
  void onEachDevice(std::function<void(int)> work) const override { work(0); }
  void synchronize() const override { finish(); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const override { return 1; }
  [[nodiscard]] c10::DeviceIndex getCurrentDevice() const override { return 0; }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return the_device(); }
  [[nodiscard]] const at::Generator& getDefaultGenerator(
      c10::DeviceIndex /*device*/) const override {
    return default_generator_;
  }
  [[nodiscard]] at::Generator getNewGenerator(c10::DeviceIndex /*device*/) const override {
    return at::make_generator<Generator>(at::detail::createCPUGenerator());
  }
  bool isPinnedPtr(const void* data) const override {
    return PinnedAllocator::instance().holds(static_cast<const char*>(data));
  }
  [[nodiscard]] c10::Allocator* getPinnedMemoryAllocator() const override {
    return &PinnedAllocator::instance();
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, static_cast<int64_t>(bytes));
  }

 private:
  at::Generator default_generator_ =
      at::make_generator<Generator>(at::detail::getDefaultCPUGenerator());
};

}  // namespace

at::Generator cpu_generator(const at::Generator& generator) {
  const auto* ours = dynamic_cast<Generator*>(generator.unsafeGetGeneratorImpl());
  return ours != nullptr ? ours->cpu : generator;
}

void register_hooks() {
  c10::SetAllocator(kType, allocator());
  PinnedAllocator::instance();  // Not later, on a thread that a fork may cut off.
  c10::impl::registerDeviceGuard(kType, new Guard);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  torch::profiler::impl::registerPrivateUse1Methods(new Profiler);
}

}  // namespace lazuli::device
