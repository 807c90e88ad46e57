// What the device's files share.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/stack.h>
#include <llvm/ADT/STLFunctionalExtras.h>

#include "base/dims.h"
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
// A place for kernels, whose registrations last as long as the process.
torch::Library& library(const char* space, c10::DispatchKey key);

// recorder.cpp: the one kernel behind every operator that computes.
void record(const c10::OperatorHandle& handle, torch::jit::Stack* stack);

// immediate.cpp: runs ATen's CPU kernel now, on the device tensors' own memory, and counts it
// as a library call or a fallback.
void run_now_counted(const trace::Operator& op, torch::jit::Stack& stack, bool library);
// A CPU tensor on a device tensor's memory. It ends the step if the tensor has pending work.
at::Tensor on_host(const at::Tensor& tensor, bool written = false);
at::Tensor upload(const at::Tensor& cpu);
// As on other devices, indices may be on the CPU. Otherwise only a 0-d tensor may.
void gather_on_device(const trace::Operator& op, std::span<c10::IValue> arguments);

// memory_ops.cpp
void set_layout(const at::TensorBase& tensor, DimsRef sizes, DimsRef strides);
void resize_storage(const c10::Storage& storage, int64_t bytes);
void copy_bytes(void* to, const void* from, int64_t bytes);
void add_memory_ops(torch::Library& library);

// composites.cpp: operators written in terms of others.
void add_composites(torch::Library& below_autograd, torch::Library& above_autograd);

// cuda_types.cpp
void add_cuda_types(torch::Library& below_autograd, torch::Library& above_autograd);
// Runs a call whose types only CUDA takes. For any other it returns false, and does nothing.
bool run_as_cuda_would(const trace::Operator& op, torch::jit::Stack& stack);

// complex.cpp: records one of a few complex operators, or returns false and does nothing.
bool record_in_real_parts(const trace::Operator& op, torch::jit::Stack& stack);

// fourier.cpp: the same for a Fourier transform, if the back end is off the host.
bool record_fourier(const trace::Operator& op, torch::jit::Stack& stack);

// sync_batch_norm.cpp
void add_sync_batch_norm(torch::Library& library);

// sparse.cpp
void add_sparse(torch::Library& dense);
// Coalesces an embedding's gradient on the CPU. For any other call it returns false.
bool coalesce_rows(const trace::Operator& op, torch::jit::Stack& stack);
// The dense tensors that hold a tensor's data: its indices and then its values, or itself.
using Parts = Small<at::Tensor, 3>;
Parts parts_of(const at::Tensor& tensor);
// The tensor that the changed parts make up, on their device.
at::Tensor map_parts(const at::Tensor& tensor,
                     llvm::function_ref<at::Tensor(const at::Tensor&)> change);

// sharding.cpp
void define_sharding_ops();
// Shards a tensor's storage, and the gradients that it will get. `wanted` is by its dimensions.
void shard(const at::Tensor& tensor, const ir::Sharding& wanted, bool with_gradients);
// By the tensor's dimensions. Empty if it is on no mesh, or its dimensions cannot say how.
std::optional<ir::Sharding> sharding_of(const at::Tensor& tensor);
// Gives a tensor the sharding of another of its shape, if that has one.
void shard_like(const at::Tensor& tensor, const at::Tensor& model);
// Hands what the host has written back to the devices, if the tensor is sharded.
void return_to_mesh(const at::Tensor& tensor);

// replicas.cpp: records a collective into the step, and ends that. It returns false, and does
// nothing, if the host has to do it.
bool run_among_replicas(const c10::OperatorHandle& handle, std::span<const c10::IValue> arguments);

// collectives.cpp
void add_collectives(torch::Library& library);

// graph.cpp
void register_graphs();

// xla_name.cpp
void register_xla_name();

// autocast.cpp
void add_autocast(torch::Library& library);

// hooks.cpp
void register_hooks();
// The CPU generator that a device generator draws from; any other is returned as it is.
at::Generator cpu_generator(const at::Generator& generator);

}  // namespace lazuli::device
