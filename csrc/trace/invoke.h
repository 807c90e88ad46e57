#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <llvm/ADT/STLFunctionalExtras.h>

#include "trace/signature.h"

// Runs recorded operators with ATen's CPU kernels.
namespace lazuli::trace {

// In its scope an operator goes straight to its kernel: no autograd, autocast, modes or profiler.
class PlainDispatch {
 public:
  PlainDispatch();

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
};

inline Layout layout_of(const at::TensorBase& tensor) {
  if (!tensor.defined()) return {};
  return {tensor.scalar_type(), to_dims(tensor.sizes()), to_dims(tensor.strides())};
}

// A tensor on any storage, made without the dispatcher.
at::Tensor tensor_on(c10::Storage storage, ScalarType dtype, DimsRef sizes, DimsRef strides,
                     int64_t offset);
inline at::Tensor tensor_on(c10::Storage storage, const Layout& layout, int64_t offset = 0) {
  return tensor_on(std::move(storage), layout.dtype, layout.sizes, layout.strides, offset);
}
// A CPU storage over memory that the caller keeps alive.
c10::Storage borrowed_storage(void* data, int64_t bytes);

// Copies, also into a tensor that has one element for a whole dimension.
void copy_into(const at::Tensor& to, const at::Tensor& from);

// `tensors` stand for the signature's. Returns the results that are new tensors.
// `arguments`, if there are any, stand for the signature's too.
Small<at::Tensor> invoke(const Signature& signature, std::span<const ir::Word> params,
                         std::span<const at::Tensor> tensors,
                         std::span<const Argument> arguments = {});

// Whether the elements at `data`, laid out as the tensor that it names, meet a requirement.
bool is_met(const Requirement& requirement, const Layout& layout, const char* data);

}  // namespace lazuli::trace
