// torch.accelerator.Graph: a capture with no arguments, which does not run while it is recorded.
#include "device/capture.h"
#include "device/device.h"
#include "trace/versions.h"

#ifdef LAZULI_HAS_ACCELERATOR_GRAPHS
#include <ATen/core/GraphImplInterface.h>

#include <fstream>

namespace lazuli::device {
namespace {

class AcceleratorGraph final : public at::GraphImplInterface {
 public:
  void capture_begin(c10::MempoolId_t /*pool*/, at::GraphCaptureMode /*mode*/) override {
    TORCH_CHECK(!recording_ && !capture_, "this graph has been captured already; reset() it first");
    recording_ = std::make_unique<Recording>(Recording::Graph);
  }

  void capture_end() override {
    TORCH_CHECK(recording_ && (Recording::active() == recording_.get() || !recording_->capture),
                "capture_end() needs a capture_begin() on the same thread");
    const std::unique_ptr<Recording> recording = std::move(recording_);
    recording->stop();
    recording->finish({});
    capture_ = recording->capture;
  }

  void replay() override {
    TORCH_CHECK(capture_, "this graph has not been captured");
    TORCH_CHECK(Recording::active() == nullptr, "a graph cannot be replayed inside a capture");
    std::ignore = capture_->replay({});
  }

  void reset() override {
    recording_ = nullptr;
    capture_ = nullptr;
  }

  void debug_dump(const std::string& path) override {
    TORCH_CHECK(capture_, "this graph has not been captured");
    std::ofstream file(path);
    for (const trace::Trace::Node& node : capture_->trace().nodes)
      file << node.signature->text() << '\n';
    TORCH_CHECK(file.flush(), "cannot write ", path);
  }

  // The first replay compiles, and all graphs share the device's one pool.
  void instantiate() override {}
  [[nodiscard]] c10::MempoolId_t pool() const override { return {0, 0}; }
  void enable_debug_mode() override {}

 private:
  std::unique_ptr<Recording> recording_;
  std::shared_ptr<Capture> capture_;
};

}  // namespace

void register_graphs() {
  at::GraphImplRegistry()->Register(
      c10::DeviceTypeName(kType, false),
      [](const at::GraphImplArgs& /*options*/) { return std::make_unique<AcceleratorGraph>(); });
}

}  // namespace lazuli::device
#else
void lazuli::device::register_graphs() {}
#endif
