// For PyTorch/XLA scripts: a tensor that is asked for on "xla" is made on the lazuli device.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include "device/device.h"

namespace lazuli::device {
namespace {

void make_here(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  for (c10::IValue& argument : std::span(*stack).last(op.schema().arguments().size())) {
    if (argument.isDevice()) argument = the_device();
  }
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), stack);
}

}  // namespace

void register_xla_name() {
  c10::impl::registerDeviceGuard(c10::kXLA, new c10::impl::NoOpDeviceGuardImpl<c10::kXLA>);
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::XLA, __FILE__, __LINE__);
  // Every other factory starts from these.
  for (const char* name : {"empty.memory_format", "empty_strided"}) {
    library->impl(name, torch::CppFunction::makeFromBoxedFunction<&make_here>());
  }
}

}  // namespace lazuli::device
