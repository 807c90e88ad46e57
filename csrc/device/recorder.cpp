// The one boxed kernel that turns a call into a node of the pending step.
#include <ATen/MemoryOverlap.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>

#include "base/error.h"
#include "device/capture.h"
#include "device/device.h"
#include "device/step.h"
#include "lower/lower.h"
#include "observe/host.h"
#include "runtime/platform.h"
#include "runtime/routes.h"
#include "trace/invoke.h"
#include "trace/overlap.h"
#include "trace/probe.h"

namespace lazuli::device {
namespace {

using c10::ScalarType;
using trace::Argument;
using trace::Operator;
using trace::SignatureRef;

// A call, taken apart.
struct Encoded {
  trace::SignatureKey key;
  step::Tensors tensors;
  Small<ir::Word, 8> params;
  uint64_t number_classes = 0;
  bool traceable = true;

  Encoded(const Operator& op, std::span<const c10::IValue> arguments) {
    key.start(op, c10::get_default_dtype_as_scalartype());
    for (int i = 0; i < length(arguments); ++i) {
      add(arguments[i], op.parameters[i].is_number);
      if (op.parameters[i].written && arguments[i].isTensor() &&
          arguments[i].toTensor().defined()) {
        traceable &= is_ours(arguments[i].toTensor());
      }
    }
  }

 private:
  void add_number(Argument::Kind kind, ScalarType type, const c10::Scalar& value) {
    key.number(kind, type);
    const bool is_unsigned = type == ScalarType::UInt64;
    traceable &= is_unsigned || trace::ir_type(type).has_value();
    if (!traceable) return;
    params.push_back(value.isFloatingPoint() ? ir::to_word(value.toDouble())
                     : is_unsigned           ? static_cast<ir::Word>(value.toUInt64())
                                             : value.toLong());
    number_classes = trace::with_class_of(value.toDouble(), number_classes);
  }

  void add_tensor(const at::Tensor& tensor) {
    if (!tensor.defined()) {
      key.plain(Argument::Undefined);
    } else if (is_ours(tensor)) {
      key.tensor(tensor.scalar_type(), tensor.sizes(), tensor.strides());
      tensors.push_back(&tensor);
      params.push_back(tensor.numel() == 0 ? 0 : tensor.storage_offset());
      traceable &=
          trace::ir_type(tensor.scalar_type()) && !tensor.is_neg() && !tensor._is_zerotensor();
    } else if (tensor.is_cpu() && tensor.dim() == 0 && trace::ir_type(tensor.scalar_type())) {
      const ir::DType type = *trace::ir_type(tensor.scalar_type());
      const ir::Word word = ir::load(tensor.const_data_ptr(), type);
      add_number(tensor.unsafeGetTensorImpl()->is_wrapped_number() ? Argument::Wrapped
                                                                   : Argument::HostScalar,
                 tensor.scalar_type(), is_float(type) ? c10::Scalar(ir::to_double(word)) : word);
    } else if (tensor.unsafeGetTensorImpl()->is_wrapped_number() &&
               tensor.scalar_type() == ScalarType::UInt64) {
      add_number(Argument::Wrapped, ScalarType::UInt64, *tensor.const_data_ptr<uint64_t>());
    } else {
      traceable = false;
    }
  }

  void add_list(const c10::IValue& list) {
    const c10::ArrayRef<c10::IValue> items = list.toListRef();
    if (list.isTensorList() || list.isOptionalTensorList()) {
      key.list(list.isTensorList() ? Argument::Tensors : Argument::OptionalTensors, items.size());
      for (const c10::IValue& item : items) {
        add(item);
        traceable &= !item.isTensor() || !item.toTensor().defined() || is_ours(item.toTensor());
      }
      return;
    }
    Dims words;
    for (const c10::IValue& item : items) {
      traceable &= item.isInt() || item.isBool() || (item.isDouble() && list.isDoubleList());
      if (!traceable) return;
      words.push_back(item.isInt()    ? item.toInt()
                      : item.isBool() ? item.toBool()
                                      : ir::to_word(item.toDouble()));
    }
    key.integers(list.isBoolList()     ? Argument::Bools
                 : list.isDoubleList() ? Argument::Floats
                                       : Argument::Ints,
                 words);
  }

  void add(const c10::IValue& value, bool is_number = false) {
    if (value.isTensor()) {
      add_tensor(value.toTensor());
    } else if (value.isNone()) {
      key.plain(Argument::None);
    } else if (value.isList()) {
      add_list(value);
    } else if (value.isString()) {
      key.text(value.toStringView());
    } else if (is_number) {
      const c10::Scalar number = value.toScalar();
      add_number(Argument::Number, number.type(), number);
    } else if (value.isInt() || value.isBool()) {
      key.integers(value.isInt() ? Argument::Int : Argument::Bool,
                   std::array{value.isInt() ? value.toInt() : value.toBool()});
    } else {
      traceable = false;
    }
  }
};

SignatureRef signature_of(const Encoded& call, bool may_run_at_once = false);

// Probing it would take as long as running it, and nothing could be fused with it.
bool is_best_run_at_once(const trace::Signature& call) {
  return call.route != trace::Route::Generated && trace::is_dear_to_probe(call);
}

// Idle strides can reach eager's results, so the call is probed with them. But a trace holds it
// without, and so is the same for every width of `x` in `x[:, -1:]`.
SignatureRef without_idle_strides(Encoded call, const trace::Signature& exact) {
  if (!exact.traceable || !exact.resized.empty() || !call.key.forget_idle_strides()) return nullptr;
  SignatureRef plain = signature_of(call);
  const bool serves = plain && plain->traceable && plain->resized.empty() &&
                      std::ranges::equal(plain->results, exact.results, &trace::Layout::lies_as);
  return serves ? plain : nullptr;
}

// Null if eager raises on zeros; it may well raise on the real data too.
SignatureRef signature_of(const Encoded& call, bool may_run_at_once) {
  SignatureRef known = trace::find_signature(call.key);
  if (known && (!known->traceable || known->was_accepted(call.number_classes))) return known;
  const std::shared_ptr<trace::Signature> fresh = known ? nullptr : call.key.decode();
  if (fresh) lower::classify(*fresh);
  if (fresh && may_run_at_once && is_best_run_at_once(*fresh)) return fresh;
  try {
    if (known || fresh->traceable) {
      trace::Probe found = probe(known ? *known : *fresh, call.params);
      if (fresh) std::tie(fresh->results, fresh->resized) = std::tie(found.results, found.resized);
    }
  } catch (const c10::Error&) {
    if (known || fresh->route == trace::Route::Generated) return nullptr;
    fresh->traceable = false;
  }
  if (fresh) {
    for (const trace::Layout& layout : fresh->results) {
      fresh->traceable &= !layout.defined() || trace::ir_type(layout.dtype).has_value();
    }
    fresh->traced = without_idle_strides(call, *fresh);
    known = add_signature(call.key, fresh);
  }
  known->note_accepted(call.number_classes);
  return known;
}

bool may_overlap_itself(const trace::Layout& layout) {
  int64_t reach = 1;
  const Dims order = stride_order(layout.strides);
  for (const int64_t dim : reversed(order)) {
    if (layout.sizes[dim] <= 1 || layout.strides[dim] == 0) continue;
    if (layout.strides[dim] < reach) return true;
    reach += (layout.sizes[dim] - 1) * layout.strides[dim];
  }
  return false;
}

// A filter of 64 bits, which spares most calls the search for overlaps.
bool may_share_a_storage(const step::Tensors& tensors) {
  uint64_t seen = 0;
  for (const at::TensorBase* tensor : tensors) {
    const auto address = reinterpret_cast<uintptr_t>(tensor->storage().unsafeGetStorageImpl());
    const uint64_t bit = uint64_t{1} << hash_mix(0, address) % 64;
    if ((seen & bit) != 0) return true;
    seen |= bit;
  }
  return false;
}

// Where an operator writes memory that it also reads, eager may raise, or give a result that
// depends on its order of work. Only eager itself can say which.
bool overlaps(const trace::Signature& signature, const step::Tensors& tensors) {
  bool writes = false;
  for (const Argument* argument : signature.tensors) {
    if (!argument->written) continue;
    writes = true;
    const bool is_dense = tensors[argument->tensor]->is_non_overlapping_and_dense();
    if (!is_dense && may_overlap_itself(argument->layout)) return true;
  }
  if (!writes || !may_share_a_storage(tensors)) return false;
  Small<trace::Extent, 8> extents;
  for (const Argument* argument : signature.tensors) {
    const at::TensorBase& tensor = *tensors[argument->tensor];
    const auto begin = reinterpret_cast<uintptr_t>(tensor.storage().data()) +
                       tensor.storage_offset() * tensor.itemsize();
    extents.push_back(
        {begin, begin + argument->layout.span_bytes(), argument->tensor, argument->written});
  }
  return any_clash(std::move(extents), [&](const trace::Extent& a, const trace::Extent& b) {
    const at::MemOverlapStatus status =
        at::get_overlap_status(*tensors[a.tensor], *tensors[b.tensor]);
    const auto is_addend = [&](const trace::Extent& extent) {
      return !extent.written && extent.tensor == signature["self"].tensor &&
             signature["beta"].present();
    };
    const bool same_points = signature.op->pointwise || signature.op->has(trace::kSamePoints) ||
                             is_addend(a) || is_addend(b);
    return status == at::MemOverlapStatus::Partial ||
           (status == at::MemOverlapStatus::Full && !same_points);
  });
}

// Records the operator of _lazuli/counter_rng.py that stands in for this one, if there is one.
bool draw_by_counter(const Operator& op, torch::jit::Stack& stack) {
  // In a capture, that operator draws its key on the device.
  thread_local bool is_inside = false;
  if (is_inside || !runtime::draws_by_counter()) return false;
  const std::string name = op.name.substr(op.name.find("::"));
  const std::optional<c10::OperatorHandle> twin = c10::Dispatcher::singleton().findSchema(
      {"lazuli_counter" + name, op.handle->schema().overload_name()});
  const auto is_complex = [](const c10::IValue& x) {
    return x.isTensor() && x.toTensor().defined() && x.toTensor().is_complex();
  };
  if (!twin || std::ranges::any_of(std::span(stack).last(op.parameters.size()), is_complex))
    return false;
  const trace::PlainDispatch plain;
  is_inside = true;
  const auto leave = c10::make_scope_exit([] { is_inside = false; });
  twin->callBoxed(stack);
  return true;
}

// Draws are eager's own stream, so they are made now. Those that overwrite a tensor with pending
// work go to a new one first, so that the step can go on.
void draw(const Operator& op, torch::jit::Stack& stack) {
  c10::IValue& first = stack[stack.size() - op.parameters.size()];
  if (!op.in_place || !op.has(trace::kOverwrites) || !is_ours(first.toTensor()) ||
      !step::is_involved(state_of(first.toTensor().storage()))) {
    run_now_counted(op, stack, true);
    return;
  }
  const at::Tensor target = first.toTensor();
  const trace::Layout layout = trace::layout_of(target);
  first = trace::tensor_on(new_storage(layout.span_bytes()), layout);
  run_now_counted(op, stack, true);
  const trace::PlainDispatch plain;
  stack.back() = target.copy_(stack.back().toTensor());
}

}  // namespace

void record(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const host::AtWork at_work;
  const Operator& op = Operator::of(handle);
  op.calls->fetch_add(1, std::memory_order_relaxed);
  std::optional<metrics::Stopwatch> stopwatch;
  if (settings::time_operators)
    stopwatch.emplace(metrics::timer(str(trace::kOperatorPrefix, op.name)));
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.parameters.size());
  if ((!op.traceable || op.random) && op.name.starts_with("aten::"))
    gather_on_device(op, arguments);
  if (op.random && draw_by_counter(op, *stack)) return;
  // A capture holds its draws as it holds any other call.
  Recording* recording = Recording::active();
  if (recording != nullptr && op.random && op.traceable && !recording->before_draw())
    recording = nullptr;
  if (!op.traceable || (op.random && recording == nullptr)) {
    return op.random ? draw(op, *stack) : run_now_counted(op, *stack, op.library);
  }
  Encoded call(op, arguments);
  if (!call.traceable) {
    gather_on_device(op, arguments);
    call = Encoded(op, arguments);
  }
  const bool may_run_at_once = recording == nullptr && !runtime::backend_has_own_memory();
  SignatureRef signature = call.traceable ? signature_of(call, may_run_at_once) : nullptr;
  if (signature && may_run_at_once && is_best_run_at_once(*signature))
    return run_now_counted(op, *stack, op.library || signature->route == trace::Route::Library);
  if (signature && !signature->resized.empty()) {
    for (const auto& [tensor, layout] : signature->resized)
      set_layout(*call.tensors[tensor], layout.sizes, layout.strides);
    call = Encoded(op, arguments);
    signature = signature_of(call);
  }
  Small<c10::Storage, 3> storages;
  const bool lazy = signature && signature->traceable && signature->resized.empty() &&
                    !overlaps(*signature, call.tensors);
  if (lazy) runtime::announce(*signature);
  if (recording != nullptr && op.random) recording->after_draw();
  const SignatureRef& traced = lazy && signature->traced ? signature->traced : signature;
  if (lazy && recording != nullptr) {
    recording->add(traced, call.tensors, call.params, storages);
  } else if (!lazy || !step::record(traced, call.tensors, call.params, storages)) {
    const auto is_shared = [](const at::TensorBase* tensor) {
      return static_cast<bool>(step::shared_memory(state_of(tensor->storage())));
    };
    return run_now_counted(op, *stack,
                           op.library || (signature && signature->route == trace::Route::Library) ||
                               (lazy && std::ranges::any_of(call.tensors, is_shared)));
  }

  Small<c10::IValue, 3> returns;
  for (int next = 0, stored = 0; const int parameter : op.returned_parameters) {
    if (parameter >= 0) {
      returns.push_back(arguments[parameter]);
    } else if (const trace::Layout& layout = signature->results[next++]; layout.defined()) {
      returns.push_back(trace::tensor_on(std::move(storages[stored++]), layout));
    } else {
      returns.push_back(at::Tensor());
    }
  }
  if (op.has(trace::kClones) && !storages.empty())
    shard_like(returns[0].toTensor(), arguments[0].toTensor());
  torch::jit::drop(*stack, op.parameters.size());
  for (c10::IValue& value : returns) stack->push_back(std::move(value));
}

}  // namespace lazuli::device
