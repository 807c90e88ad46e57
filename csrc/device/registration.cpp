// Decides, for every operator, which kernel device tensors reach.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "device/device.h"
#include "lower/lower.h"

namespace lazuli::device {
namespace {

using c10::DispatchKey;
using torch::CppFunction;

void refuse(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* /*stack*/) {
  const char* kind = keys.has(DispatchKey::Quantized) ? "quantized" : "nested";
  TORCH_CHECK_NOT_IMPLEMENTED(false, "the lazuli device does not support ", kind, " tensors (in ",
                              op.schema().name(), ")");
}

// A kernel for all back ends outranks a fallback. Where eager runs that kernel too, and there is no
// lowering, it is welcome: it calls other operators, and those are recorded.
bool outranks_composite(const c10::OperatorHandle& handle) {
  if (!handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) &&
      !handle.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) &&
      !handle.hasKernelForDispatchKey(DispatchKey::CPU)) {
    return false;
  }
  if (handle.hasKernelForDispatchKey(DispatchKey::PrivateUse1)) return false;
  if (handle.hasKernelForDispatchKey(DispatchKey::CPU)) return true;
  const trace::Operator& op = trace::Operator::of(handle);
  const auto& parameters = op.parameters;
  const auto is_named = [&](const char* name) {
    return std::ranges::count(parameters, name, &trace::Operator::Parameter::name) > 0;
  };
  // Factories make an empty tensor and fill it.
  if (is_named("device") || op.has(trace::kRecordedInParts)) return false;
  const bool generated_out = handle.hasTag(at::Tag::generated) && !op.in_place;
  return (lower::has_lowering(op.family) && !generated_out) || op.has(trace::kNeedsCpu);
}

}  // namespace

torch::Library& library(const char* space, DispatchKey key) {
  return *new torch::Library(torch::Library::IMPL, space, key, __FILE__, __LINE__);
}

void register_device() {
  register_hooks();
  register_graphs();
  define_sharding_ops();
  torch::Library& aten = library("aten", DispatchKey::PrivateUse1);
  add_memory_ops(aten);
  torch::Library& above_autograd = library("aten", DispatchKey::AutogradPrivateUse1);
  add_composites(aten, above_autograd);
  add_cuda_types(aten, above_autograd);
  add_sync_batch_norm(aten);
  add_sync_batch_norm(above_autograd);
  add_sparse(aten);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(name);
    if (!name.name.starts_with("aten::") || !handle || !outranks_composite(*handle)) continue;
    aten.impl(c10::toString(name).c_str(), CppFunction::makeFromBoxedFunction<&record>());
  }
  library("_", DispatchKey::PrivateUse1).fallback(CppFunction::makeFromBoxedFunction<&record>());
  for (const DispatchKey key :
       {DispatchKey::QuantizedPrivateUse1, DispatchKey::NestedTensorPrivateUse1}) {
    library("_", key).fallback(CppFunction::makeFromBoxedFunction<&refuse>());
  }
  add_collectives(library("c10d", DispatchKey::PrivateUse1));
  add_collectives(library("c10d", DispatchKey::SparsePrivateUse1));
  add_autocast(library("aten", DispatchKey::AutocastPrivateUse1));
  library("_", DispatchKey::AutocastPrivateUse1).fallback(CppFunction::makeFallthrough());
}

}  // namespace lazuli::device
