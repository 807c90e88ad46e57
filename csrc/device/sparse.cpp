// Sparse tensors, whose indices and values are dense device tensors. ATen's kernels compute on
// those parts where they lie, so an update of a few rows touches no others.
#include <ATen/EmptyTensor.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <torch/library.h>

#include <ranges>

#include "device/capture.h"
#include "device/device.h"
#include "runtime/event.h"
#include "runtime/ledger.h"
#include "trace/invoke.h"

namespace lazuli::device {
namespace {

using c10::DispatchKey;
using torch::CppFunction;

// Their CPU kernels only hand out, make or copy parts, and so serve any device.
bool only_handles_parts(std::string_view name) {
  // clang-format off
  static const std::vector<std::string_view> names{
      "_indices", "_values", "indices", "values", "crow_indices", "col_indices", "ccol_indices",
      "row_indices", "_nnz", "sparse_dim", "dense_dim", "_dimI", "_dimV", "is_coalesced",
      "_coalesced_", "is_pinned", "_pin_memory", "empty", "empty_like", "clone", "zero_", "copy_",
      "copy_sparse_to_sparse_", "resize_", "resize_as_sparse_", "sparse_resize_",
      "sparse_resize_and_clear_", "_sparse_coo_tensor_with_dims",
      "_sparse_coo_tensor_with_dims_and_tensors"};
  // clang-format on
  return contains(names, name);
}

// Operators on dense tensors that make, or check, sparse ones.
bool serves_sparse_tensors(std::string_view name) {
  return name.find("sparse") != std::string_view::npos ||
         name.starts_with("_convert_indices_from") || name == "_spdiags";
}

template <DispatchKey key>
void run_on_parts(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  // Reports have no other sign that a step has sparse tensors.
  const bool is_noted = runtime::is_watched() && serves_sparse_tensors(handle.schema().name());
  const Source* source = is_noted ? runtime::ledger::reach_line() : nullptr;
  handle.redispatchBoxed(c10::DispatchKeySet(key), stack);
  if (is_noted) runtime::ledger::end_lap(runtime::ledger::Library, handle.schema().name(), source);
}

// Whether `sparse` holds some rows of a tensor like `dense`, as an embedding's gradient does.
bool holds_rows_of(const at::Tensor& sparse, const at::Tensor& dense) {
  return is_ours(dense) && is_ours(sparse) && dense.layout() == at::kStrided &&
         sparse.is_sparse() && sparse.sparse_dim() == 1 && sparse.sizes() == dense.sizes() &&
         sparse.dtype() == dense.dtype() && dense.is_contiguous() &&
         (dense.scalar_type() == at::kFloat || dense.scalar_type() == at::kDouble);
}

// What optimizers do with such rows is indexing, which the step can hold.
bool record_as_indexing(const trace::Operator& op, torch::jit::Stack& stack) {
  const bool adds = op.name == "aten::add_";
  if (!adds && op.name != "aten::sparse_mask") return false;
  const std::span<c10::IValue> arguments = std::span(stack).last(op.parameters.size());
  // A capture would not notice that a sparse tensor has got other parts.
  if (!arguments[1].isTensor() || Recording::active() != nullptr) return false;
  at::Tensor result = arguments[0].toTensor();
  const at::Tensor sparse = arguments[1].toTensor();
  const trace::PlainDispatch plain;
  if (!holds_rows_of(sparse, result) || (!adds && !sparse.is_coalesced())) return false;
  const Parts parts = parts_of(sparse);
  if (parts[1].is_alias_of(result)) return false;
  if (adds) {
    result.index_add_(0, parts[0][0], parts[1], arguments[2].toScalar());
  } else {
    result = at::_sparse_coo_tensor_with_dims_and_tensors(
        1, sparse.dense_dim(), sparse.sizes(), parts[0].clone(),
        result.index_select(0, parts[0][0]), sparse.options(), true);
  }
  torch::jit::drop(stack, op.parameters.size());
  stack.emplace_back(std::move(result));
  return true;
}

void compute(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const trace::Operator& op = trace::Operator::of(handle);
  op.calls->fetch_add(1, std::memory_order_relaxed);
  if (record_as_indexing(op, *stack)) return;
  gather_on_device(op, std::span(*stack).last(op.parameters.size()));
  run_now_counted(op, *stack, op.name.starts_with("aten::"));
}

void embedding_bag_backward(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  const std::span<c10::IValue> arguments = std::span(*stack).last(schema.arguments().size());
  const int sparse = schema.argumentIndexWithName("sparse").value();
  (arguments[sparse].toBool() ? compute : record)(handle, stack);
}

}  // namespace

// ATen takes three times as long, since it moves a row an element at a time.
bool coalesce_rows(const trace::Operator& op, torch::jit::Stack& stack) {
  if (op.name != "aten::_coalesce" || op.parameters.size() != 1) return false;
  const at::Tensor& sparse = stack.back().toTensor();
  if (!sparse.is_sparse() || sparse.sparse_dim() != 1 || sparse.scalar_type() != at::kFloat)
    return false;
  const at::Tensor indices = parts_of(sparse)[0].contiguous();
  const at::Tensor values = parts_of(sparse)[1].contiguous();
  if (values.numel() == 0 || values.is_neg()) return false;
  const int64_t width = values.numel() / values.size(0);
  std::vector<std::pair<int64_t, int64_t>> order;
  order.reserve(indices.numel());
  for (const int64_t row : std::span(indices.const_data_ptr<int64_t>(), indices.numel()))
    order.emplace_back(row, length(order));
  std::ranges::sort(order);
  const auto is_first = [&](int64_t i) { return i == 0 || order[i].first != order[i - 1].first; };
  Dims sizes = to_dims(values.sizes());
  sizes[0] = std::ranges::count_if(std::views::iota(0, length(order)), is_first);
  const at::Tensor rows = at::detail::empty_cpu({1, sizes[0]}, at::kLong);
  const at::Tensor sums = at::detail::empty_cpu({sizes.data(), sizes.size()}, at::kFloat);
  auto* const first_row = rows.mutable_data_ptr<int64_t>();
  std::vector<std::pair<int64_t, bool>> places(order.size());  // And whether it is first there.
  for (int64_t i = 0, last = -1; i < length(order); ++i) {
    if (is_first(i)) first_row[++last] = order[i].first;
    places[order[i].second] = {last, is_first(i)};
  }
  // The values have left the cache, so they are read in their order.
  const float* terms = values.const_data_ptr<float>();
  auto* const first_sum = sums.mutable_data_ptr<float>();
  for (const auto& [place, starts] : places) {
    float* sum = first_sum + place * width;
    if (starts) {
      std::copy_n(terms, width, sum);
    } else {
      std::transform(sum, sum + width, terms, sum, std::plus<>());
    }
    terms += width;
  }
  stack.back() = at::_sparse_coo_tensor_with_dims_and_tensors(1, sparse.dense_dim(), sparse.sizes(),
                                                              rows, sums, sparse.options(), true);
  return true;
}

Parts parts_of(const at::Tensor& tensor) {
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (const auto* coo = dynamic_cast<const at::SparseTensorImpl*>(impl)) {
    return {coo->indices(), coo->values()};
  }
  if (const auto* csr = dynamic_cast<const at::SparseCsrTensorImpl*>(impl)) {
    return {csr->compressed_indices(), csr->plain_indices(), csr->values()};
  }
  return {tensor};
}

at::Tensor map_parts(const at::Tensor& tensor,
                     llvm::function_ref<at::Tensor(const at::Tensor&)> change) {
  Parts parts = parts_of(tensor);
  for (at::Tensor& part : parts) part = change(part);
  if (parts.size() == 1) return parts[0];
  const trace::PlainDispatch plain;
  const at::TensorOptions options = parts.back().options().layout(tensor.layout());
  if (!tensor.is_sparse()) {
    return at::_sparse_compressed_tensor_unsafe(parts[0], parts[1], parts[2], tensor.sizes(),
                                                options);
  }
  return at::_sparse_coo_tensor_with_dims_and_tensors(tensor.sparse_dim(), tensor.dense_dim(),
                                                      tensor.sizes(), parts[0], parts[1], options,
                                                      tensor.is_coalesced());
}

void add_sparse(torch::Library& dense) {
  torch::Library& coo = library("aten", DispatchKey::SparsePrivateUse1);
  torch::Library& csr = library("aten", DispatchKey::SparseCsrPrivateUse1);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& full_name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> handle = dispatcher.findSchema(full_name);
    if (!full_name.name.starts_with("aten::") || !handle) continue;
    const std::string name = full_name.name.substr(6);
    const auto add = [&]<DispatchKey cpu>(torch::Library& ours) {
      if (!handle->hasKernelForDispatchKey(cpu)) return;
      ours.impl(c10::toString(full_name).c_str(),
                only_handles_parts(name) ? CppFunction::makeFromBoxedFunction<&run_on_parts<cpu>>()
                                         : CppFunction::makeFromBoxedFunction<&compute>());
    };
    add.operator()<DispatchKey::SparseCPU>(coo);
    add.operator()<DispatchKey::SparseCsrCPU>(csr);
    if (serves_sparse_tensors(name)) add.operator()<DispatchKey::CPU>(dense);
  }
  dense.impl("_embedding_bag_backward",
             CppFunction::makeFromBoxedFunction<&embedding_bag_backward>());
  for (const DispatchKey key : {DispatchKey::SparsePrivateUse1, DispatchKey::SparseCsrPrivateUse1})
    library("_", key).fallback(CppFunction::makeFromBoxedFunction<&compute>());
}

}  // namespace lazuli::device
