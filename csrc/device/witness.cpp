// Listens where PyTorch's profiler does.
#include "device/witness.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "device/device.h"
#include "observe/host.h"
#include "trace/invoke.h"

namespace lazuli::device {
namespace {

thread_local Witness* listening = nullptr;

// Comparing more before each replay would take about as long as a model's Python.
constexpr int64_t kMostBytesRead = 4 << 20;

bool is_plain_memory(const at::Tensor& tensor) {
  return tensor.defined() && (is_ours(tensor) || tensor.is_cpu()) && tensor.has_storage() &&
         !tensor.is_nested() && !tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
         !tensor.key_set().has(c10::DispatchKey::Python) && !tensor._is_zerotensor() &&
         !tensor.key_set().has(c10::DispatchKey::FuncTorchGradWrapper);
}

void for_tensors(const auto& values, const auto& visit) {
  for (const c10::IValue& value : values) {
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (item.isTensor() && item.toTensor().defined()) visit(item.toTensor());
    }
  }
}

// What is no operator, such as an autograd function, has its operators seen one by one.
std::unique_ptr<at::ObserverContext> enter_operator(const at::RecordFunction& call) {
  if (listening == nullptr || !call.operator_name() || listening->depth++ > 0) return nullptr;
  std::vector<at::Tensor>& operands = listening->host_operands;
  for_tensors(call.inputs(), [&](const at::Tensor& tensor) {
    listening->note(tensor);
    if (tensor.is_cpu() && is_plain_memory(tensor)) operands.push_back(tensor);
  });
  if (operands.empty()) return nullptr;
  const auto handle = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  if (!handle || handle->schema().is_mutable()) {
    for (const at::Tensor& tensor : std::exchange(operands, {})) listening->note_contents(tensor);
  }
  return nullptr;
}

void leave_operator(const at::RecordFunction& call, at::ObserverContext* /*context*/) {
  if (listening == nullptr || !call.operator_name() || --listening->depth > 0) return;
  const std::vector<c10::IValue>& outputs = call.outputs();
  // Only the result tells whether `reshape` or `to` has read its operand, or made a view of it.
  for (const at::Tensor& operand : std::exchange(listening->host_operands, {})) {
    bool is_viewed = false;
    for_tensors(outputs, [&](const at::Tensor& result) {
      is_viewed = result.has_storage() && result.is_alias_of(operand);
    });
    if (!is_viewed) listening->note_contents(operand);
  }
  if (listening->drew || outputs.empty() || !outputs[0].isTensor() ||
      !outputs[0].toTensor().defined() || !outputs[0].toTensor().is_cpu()) {
    return;
  }
  const auto handle = c10::Dispatcher::singleton().findSchema(*call.operator_name());
  listening->drew = handle && handle->hasTag(at::Tag::nondeterministic_seeded);
  if (listening->drew) listening->draw_source = host::source(false);
}

std::unique_ptr<at::ObserverContext> enter_backward(const at::RecordFunction& /*node*/) {
  if (listening != nullptr) listening->ran_backward = true;
  return nullptr;
}

}  // namespace

Sighting::Sighting(const at::Tensor& seen)
    : tensor(seen.getIntrusivePtr()),
      storage(seen.storage().getWeakStorageImpl()),
      layout(trace::layout_of(seen)),
      offset(seen.storage_offset()),
      requires_grad(seen.requires_grad()) {}

bool Sighting::is_on_device() const { return tensor._unsafe_get_target()->is_privateuseone(); }

// The caller holds the GIL, so the tensor cannot die meanwhile.
bool Sighting::holds() const {
  if (tensor.expired()) return false;
  const c10::TensorImpl& now = *tensor._unsafe_get_target();
  return now.has_storage() &&
         now.storage().unsafeGetStorageImpl() == storage._unsafe_get_target() &&
         now.storage_offset() == offset && now.dtype() == layout.dtype &&
         std::ranges::equal(now.sizes(), layout.sizes) &&
         std::ranges::equal(now.strides(), layout.strides) && now.requires_grad() == requires_grad;
}

void Sighting::prefetch() const {
  constexpr size_t kLine = 64;
  const auto* bytes = reinterpret_cast<const char*>(tensor._unsafe_get_target());
  for (size_t at = 0; at < sizeof(c10::TensorImpl); at += kLine) __builtin_prefetch(bytes + at);
}

bool HostRead::holds() const {
  const c10::intrusive_ptr<c10::StorageImpl> now = storage.lock();
  return now && is_kept() && begin + bytes <= static_cast<int64_t>(now->nbytes()) &&
         std::string_view(static_cast<const char*>(now->data()) + begin, bytes) == contents;
}

void count_write(c10::TensorImpl& tensor) {
  if (tensor.version_counter().enabled()) tensor.bump_version();
}

void Witness::start() {
  listening = this;
  callbacks_ = {
      at::addThreadLocalCallback(at::RecordFunctionCallback(enter_operator, leave_operator)
                                     .needsInputs(true)
                                     .needsOutputs(true)
                                     .scopes({at::RecordScope::FUNCTION})),
      at::addThreadLocalCallback(
          at::RecordFunctionCallback(enter_backward).scopes({at::RecordScope::BACKWARD_FUNCTION}))};
}

void Witness::deafen() {
  if (listening == this) listening = nullptr;
  host_operands.clear();
}

void Witness::stop() {
  deafen();
  for (const uint64_t callback : std::exchange(callbacks_, {})) at::removeCallback(callback);
}

void Witness::note(const at::Tensor& tensor, bool by_name) {
  if (!is_plain_memory(tensor)) return;
  const auto [entry, is_new] = seen_.try_emplace(tensor.unsafeGetTensorImpl());
  if (!entry->second && (is_new || by_name)) entry->second.emplace(tensor);
  if (by_name) named_.push_back(entry->first);
}

void Witness::note_contents(const at::Tensor& tensor) {
  if (!is_plain_memory(tensor) || !tensor.is_cpu() || tensor.numel() == 0) return;
  const c10::Storage& storage = tensor.storage();
  const int64_t begin = tensor.storage_offset() * tensor.element_size();
  const int64_t bytes = trace::layout_of(tensor).span_bytes();
  if (begin + bytes > static_cast<int64_t>(storage.nbytes())) return;
  const auto [entry, is_new] = reads_.try_emplace({storage.unsafeGetStorageImpl(), begin, bytes},
                                                  storage.getWeakStorageImpl(), begin, bytes);
  if (is_new && bytes <= kMostBytesRead)
    entry->second.contents.assign(static_cast<const char*>(storage.data()) + begin, bytes);
}

std::vector<Sighting> Witness::survivors() const {
  std::vector<Sighting> alive;
  for (const auto& [address, sighting] : seen_) {
    if (sighting && !sighting->tensor.expired()) alive.push_back(*sighting);
  }
  return alive;
}

std::vector<HostRead> Witness::surviving_reads() {
  std::vector<HostRead> alive;
  for (auto& [range, read] : std::exchange(reads_, {})) {
    if (!read.storage.expired()) alive.push_back(std::move(read));
  }
  return alive;
}

bool Witness::all_hold() const {
  return std::ranges::all_of(named_, [&](const auto* tensor) { return seen_.at(tensor)->holds(); });
}

}  // namespace lazuli::device
