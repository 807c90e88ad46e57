// The operators that make, view, resize and transfer storages.
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/RangeUtils.h>
#include <ATen/native/Resize.h>
#include <ATen/ops/_local_scalar_dense_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/empty_like_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <cstring>

#include "base/heap.h"
#include "device/capture.h"
#include "device/device.h"
#include "device/step.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "trace/invoke.h"
#include "trace/versions.h"

namespace lazuli::device {
namespace {

using at::Tensor;
using c10::IntArrayRef;
using std::optional;

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

void check_options(optional<c10::Device> device, optional<bool> pinned) {
  TORCH_CHECK(!device || device->index() <= 0, "there is only one lazuli device, lazuli:0; got ",
              *device);
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
}

Tensor empty(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> /*layout*/,
             optional<c10::Device> device, optional<bool> pinned,
             optional<at::MemoryFormat> format) {
  check_options(device, pinned);
  return at::detail::empty_generic(size, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<at::ScalarType> dtype,
                     optional<at::Layout> /*layout*/, optional<c10::Device> device,
                     optional<bool> pinned) {
  check_options(device, pinned);
  return at::detail::empty_strided_generic(size, stride, allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

Tensor empty_like(const Tensor& self, optional<at::ScalarType> dtype, optional<at::Layout> layout,
                  optional<c10::Device> device, optional<bool> pinned,
                  optional<at::MemoryFormat> format) {
  Tensor fresh = at::native::empty_like(self, dtype, layout, device, pinned, format);
  shard_like(fresh, self);
  return fresh;
}

// The zero-tensor shortcut has no storage, and real zeros cost nothing here until they are needed.
Tensor zeros(IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout> layout,
             optional<c10::Device> device, optional<bool> pinned) {
  return empty(size, dtype, layout, device, pinned, std::nullopt).zero_();
}

void make_room(const c10::Storage& storage, DimsRef sizes, DimsRef strides, int64_t offset,
               int64_t item_bytes) {
  const int64_t span = span_of(sizes, strides);
  if (span > 0 && (offset + span) * item_bytes > static_cast<int64_t>(storage.nbytes())) {
    resize_storage(storage, (offset + span) * item_bytes);
  }
}

const Tensor& resize(const Tensor& self, IntArrayRef size, optional<at::MemoryFormat> format) {
  if (self.sizes() != size || format) {
    const Tensor model = at::detail::empty_meta(size, self.scalar_type(), format);
    set_layout(self, model.sizes(), model.strides());
  }
  return self;  // NOLINT(bugprone-return-const-ref-from-parameter): ATen's signature.
}

Tensor& set_storage(Tensor& self, c10::Storage storage, int64_t offset, IntArrayRef size,
                    IntArrayRef stride) {
  if (storage.device_type() == kType && offset >= 0 &&
      (stride.data() == nullptr || stride.size() == size.size())) {
    make_room(storage, size, stride.data() == nullptr ? row_major_strides(size) : to_dims(stride),
              offset, self.element_size());
  }
  return at::native::set_storage_cpu_(self, std::move(storage), offset, size, stride);
}

Tensor& set_empty(Tensor& self) { return set_storage(self, new_storage(0), 0, {0}, {}); }

void count_transfer(const Tensor& to, int64_t start_ns) {
  static auto& bytes_to_device = metrics::counter("bytes_to_device");
  static auto& bytes_to_host = metrics::counter("bytes_to_host");
  static auto& to_device = metrics::timer("to_device");
  static auto& to_host = metrics::timer("to_host");
  (is_ours(to) ? bytes_to_device : bytes_to_host) += static_cast<int64_t>(to.nbytes());
  (is_ours(to) ? to_device : to_host).add(metrics::now_ns() - start_ns);
}

bool is_plain_copy(const Tensor& to, const Tensor& from) {
  const auto is_plain = [](const Tensor& x) {
    return x.is_cpu() && x.layout() == at::kStrided && x.is_contiguous() && !x.is_conj() &&
           !x.is_neg() && !x.is_quantized() && x.scalar_type() != at::kBool;
  };
  return is_plain(to) && is_plain(from) && to.dtype() == from.dtype() &&
         to.sizes() == from.sizes() && to.numel() > 0 &&
         (to.const_data_ptr() >= static_cast<const char*>(from.const_data_ptr()) + from.nbytes() ||
          from.const_data_ptr() >= static_cast<const char*>(to.const_data_ptr()) + to.nbytes());
}

void copy(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const host::AtWork at_work;
  const std::span<c10::IValue> arguments = std::span(*stack).last(3);
  const Tensor to = arguments[0].toTensor();
  const Tensor from = arguments[1].toTensor();
  if (is_ours(to) && is_ours(from) && trace::ir_type(to.scalar_type()) &&
      trace::ir_type(from.scalar_type()) && !to.is_neg() && !from.is_neg() &&
      !from._is_zerotensor()) {
    return record(op, stack);
  }
  // A model is moved parameter by parameter, and drops each original.
  if (from.is_cpu() && from.requires_grad() && from.is_leaf())
    note_holes_in_heap(static_cast<int64_t>(from.nbytes()));
  const trace::PlainDispatch plain;
  if (Recording::active() != nullptr && from.is_cpu() && !from._is_zerotensor()) {
    to.copy_(Recording::active()->upload(from));
  } else if (from._is_zerotensor()) {
    to.zero_();
  } else if (is_ours(to) && is_ours(from) && to.is_complex() && to.dtype() == from.dtype() &&
             !to.is_conj() && !from.is_conj() && !to.is_neg() && !from.is_neg()) {
    at::view_as_real(to).copy_(at::view_as_real(from));
  } else if (!is_ours(from) && step::is_involved(state_of(to.storage()))) {
    // The data is taken now, and reaches its place in its turn.
    const Tensor taken = at::empty_like(from, to.options());
    shard_like(taken, to);
    to.copy_(taken.copy_(from));
  } else if (!to.is_meta()) {
    const Tensor source = is_ours(from) ? on_host(from) : from;
    const Tensor target = is_ours(to) ? on_host(to, true) : to;
    const int64_t start_ns = metrics::now_ns();
    if (is_plain_copy(target, source)) {
      copy_bytes(target.data_ptr(), source.const_data_ptr(), static_cast<int64_t>(target.nbytes()));
    } else {
      target.copy_(source);
    }
    if (is_ours(from) != is_ours(to)) count_transfer(to, start_ns);
  }
  if (Recording::active() == nullptr) return_to_mesh(to);
  torch::jit::drop(*stack, 2);
}

c10::Scalar item(const Tensor& self) {
  const Tensor value = on_host(self);
  return at::native::_local_scalar_dense_cpu(value);
}

// Its size depends on numbers, which signatures leave out, so the result is sized first.
void arange(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = std::span(*stack).last(4);
  const auto size = [&]<class T>(T) {
    return at::native::compute_arange_size<T>(arguments[0].toScalar(), arguments[1].toScalar(),
                                              arguments[2].toScalar());
  };
  const Tensor& out = arguments[3].toTensor();
  const int64_t count = out.scalar_type() == at::kLong ? size(int64_t{}) : size(double{});
  if (out.numel() != count) at::native::resize_output(out, {count});
  record(op, stack);
}

}  // namespace

void copy_bytes(void* to, const void* from, int64_t bytes) {
  // Less than this has just been made in this core's cache, and is copied before another wakes.
  constexpr int64_t kBytesWorthAThread = 1 << 20;
  at::parallel_for(0, bytes, kBytesWorthAThread, [&](int64_t begin, int64_t end) {
    std::memcpy(static_cast<char*>(to) + begin, static_cast<const char*>(from) + begin,
                end - begin);
  });
}

void set_layout(const at::TensorBase& tensor, DimsRef sizes, DimsRef strides) {
  make_room(tensor.storage(), sizes, strides, tensor.storage_offset(), tensor.element_size());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(IntArrayRef(sizes.data(), sizes.size()),
                                                      {strides.data(), strides.size()});
}

void resize_storage(const c10::Storage& storage, int64_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const c10::Storage old = new_storage(bytes);
  trace::versions::swap_memory(*storage.unsafeGetStorageImpl(), *old.unsafeGetStorageImpl());
  const int64_t kept = std::min(bytes, static_cast<int64_t>(old.nbytes()));
  if (kept == 0 || !step::has_contents(state_of(old))) return;
  const trace::PlainDispatch plain;
  const trace::Layout start{at::kByte, {kept}, {1}};
  trace::tensor_on(storage, start).copy_(trace::tensor_on(old, start));
}

void add_memory_ops(torch::Library& library) {
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("empty_like", TORCH_FN(empty_like));
  library.impl("_efficientzerotensor", TORCH_FN(zeros));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("set_", TORCH_FN(set_empty));
  library.impl("set_.source_Storage",
               static_cast<Tensor& (*)(Tensor&, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("_local_scalar_dense", TORCH_FN(item));
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
  library.impl("arange.start_out", torch::CppFunction::makeFromBoxedFunction<&arange>());
  library.impl("record_stream", [](Tensor& /*self*/, c10::Stream /*stream*/) {});
}

}  // namespace lazuli::device
