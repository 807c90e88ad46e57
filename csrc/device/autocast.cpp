// torch.autocast("lazuli") casts the operators that the CPU's autocast does, in the same way.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "device/device.h"

// Their header includes every operator's.
namespace at::autocast {
TORCH_API ScalarType get_autocast_dtype(DeviceType device_type);
TORCH_API Tensor cached_cast(ScalarType to_type, const Tensor& arg, c10::DeviceType device_type);
}  // namespace at::autocast

namespace lazuli::device {
namespace {

enum class Policy : uint8_t { Narrow, Single, Widest };

Policy policy_of(const std::string& family) {
  static const std::vector<std::string_view> narrow{"conv1d",
                                                    "conv2d",
                                                    "conv3d",
                                                    "conv_transpose1d",
                                                    "conv_transpose2d",
                                                    "conv_transpose3d",
                                                    "conv_tbc",
                                                    "_convolution",
                                                    "mm",
                                                    "bmm",
                                                    "addmm",
                                                    "addbmm",
                                                    "baddbmm",
                                                    "_addmm_activation",
                                                    "matmul",
                                                    "linear",
                                                    "linalg_vecdot",
                                                    "prelu",
                                                    "scaled_dot_product_attention",
                                                    "_native_multi_head_attention",
                                                    "mkldnn_rnn_layer"};
  if (contains(narrow, family)) return Policy::Narrow;
  return family == "cat" || family == "stack" || family == "index_copy" ? Policy::Widest
                                                                        : Policy::Single;
}

template <Policy policy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard once(c10::DispatchKey::AutocastPrivateUse1);
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  at::ScalarType type =
      policy == Policy::Single ? at::kFloat : at::autocast::get_autocast_dtype(kType);
  for (const c10::IValue& value : arguments) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      const bool is_single = item.isTensor() && is_ours(item.toTensor()) &&
                             item.toTensor().scalar_type() == at::kFloat;
      if (policy == Policy::Widest && is_single) type = at::kFloat;
    }
  }
  for (c10::IValue& value : arguments) {
    if (value.isTensor()) {
      value = at::autocast::cached_cast(type, value.toTensor(), kType);
    } else if (value.isTensorList()) {
      std::vector<at::Tensor> tensors = value.toTensorVector();
      for (at::Tensor& tensor : tensors) tensor = at::autocast::cached_cast(type, tensor, kType);
      value = tensors;
    }
  }
  op.callBoxed(stack);
}

}  // namespace

void add_autocast(torch::Library& library) {
  using torch::CppFunction;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name :
       dispatcher.getAllOpNamesForDispatchKey(c10::DispatchKey::AutocastCPU)) {
    if (!name.name.starts_with("aten::")) continue;
    const Policy policy = policy_of(name.name.substr(6));
    library.impl(c10::toString(name).c_str(),
                 policy == Policy::Narrow
                     ? CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::Narrow>>()
                 : policy == Policy::Single
                     ? CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::Single>>()
                     : CppFunction::makeFromBoxedFunction<&cast_and_call<Policy::Widest>>());
  }
}

}  // namespace lazuli::device
