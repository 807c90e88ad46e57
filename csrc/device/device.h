#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>

#include "device/storage.h"
#include "trace/operator.h"

namespace c10 {
class OperatorHandle;
}
namespace torch {
class Library;
}

namespace lazuli::device {

inline bool is_ours(const at::TensorBase& tensor) {
  return tensor.defined() && tensor.is_privateuseone();
}

// An argument with `change` applied to each of its tensors.
template <class Change>
c10::IValue map_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor())
    return value.toTensor().defined() ? c10::IValue(change(value.toTensor())) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

// Makes PrivateUse1 the lazuli device, for good. Defined in registration.cpp.
void register_device();

// recorder.cpp: the one kernel behind every operator that computes.
void record(const c10::OperatorHandle& handle, torch::jit::Stack* stack);

// immediate.cpp: runs ATen's CPU kernel now, on the device tensors' own memory, and counts it
// as a library call or a fallback.
void run_now_counted(const trace::Operator& op, torch::jit::Stack& stack, bool library);
// A CPU tensor on a device tensor's memory. It ends the step if the tensor has pending work.
at::Tensor on_host(const at::Tensor& tensor, bool written = false);
at::Tensor upload(const at::Tensor& cpu);

// memory_ops.cpp
void set_layout(const at::TensorBase& tensor, DimsRef sizes, DimsRef strides);
void resize_storage(const c10::Storage& storage, int64_t bytes);
void add_memory_ops(torch::Library& library);

// composites.cpp: operators written in terms of others.
void add_composites(torch::Library& below_autograd, torch::Library& above_autograd);

// collectives.cpp
void add_collectives(torch::Library& library);

// xla_name.cpp
void register_xla_name();

// autocast.cpp
void add_autocast(torch::Library& library);

// hooks.cpp
void register_hooks();
// The CPU generator that a device generator draws from; any other is returned as it is.
at::Generator cpu_generator(const at::Generator& generator);

}  // namespace lazuli::device
