// Calls that cannot wait for the end of the step: the host needs their results, or their shapes.
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include "base/text.h"
#include "device/device.h"
#include "device/step.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/ledger.h"
#include "runtime/routes.h"
#include "trace/draws.h"
#include "trace/invoke.h"
#include "trace/versions.h"

namespace lazuli::device {
namespace {

using runtime::Ending;

c10::Storage host_storage(const BufferRef& buffer, int64_t bytes) {
  const auto release = [](void* held) { delete static_cast<BufferRef*>(held); };
  return {c10::Storage::use_byte_size_t(),
          static_cast<size_t>(bytes),
          {buffer->residence.block.get(), new BufferRef(buffer), release, at::kCPU},
          c10::GetCPUAllocator(),
          true};
}

at::Tensor same_view(c10::Storage storage, const at::Tensor& model) {
  at::Tensor view =
      trace::tensor_on(std::move(storage), trace::layout_of(model), model.storage_offset());
  view._set_conj(model.is_conj());
  view._set_neg(model.is_neg());
  return view;
}

c10::Storage device_copy(const c10::Storage& cpu) {
  c10::Storage storage = new_storage(static_cast<int64_t>(cpu.nbytes()));
  const BufferRef buffer = step::acquire({{{&state_of(storage), true}}}, {Ending::HostWrite})[0];
  copy_bytes(buffer->residence.block.get(), cpu.data(), static_cast<int64_t>(cpu.nbytes()));
  return storage;
}

std::string describe(const trace::Operator& op, std::span<const c10::IValue> arguments) {
  std::vector<std::string> types;
  for (const c10::IValue& argument : arguments) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      const std::optional<ir::DType> type = trace::ir_type(tensor.scalar_type());
      types.push_back(str(type ? name(*type) : c10::toString(tensor.scalar_type()), "[",
                          join(tensor.sizes()), "]"));
      return tensor;
    });
  }
  return str(op.name, "(", join(types, ", "), ")");
}

// The CPU twins of a call's device tensors. Tensors that share a storage still do.
class Twins {
 public:
  Twins(const trace::Operator& op, std::span<c10::IValue> arguments, Ending::Cause cause) {
    Small<step::Use> uses;
    for (int i = 0; i < length(arguments); ++i) {
      map_tensors(arguments[i], [&](const at::Tensor& tensor) {
        if (!is_ours(tensor)) return tensor;
        for (const at::Tensor& part : parts_of(tensor)) {
          const int at = position(part);
          if (at == length(uses)) {
            storages_.push_back({part.storage(), {}});
            uses.push_back({&state_of(part.storage()), false});
          }
          uses[at].written |= op.parameters[i].written;
        }
        return tensor;
      });
    }
    buffers_ = step::acquire(uses, {cause, &op});
    for (int i = 0; i < length(uses); ++i)
      storages_[i].cpu = host_storage(buffers_[i], uses[i].state->bytes);
    for (int i = 0; i < length(arguments); ++i) {
      c10::IValue& value = arguments[i];
      if (value.isGenerator()) value = cpu_generator(value.toGenerator());
      if (value.isDevice() && value.toDevice().type() == kType) value = c10::Device(at::kCPU);
      value = map_tensors(value, [&](const at::Tensor& tensor) {
        if (!is_ours(tensor)) return tensor;
        at::Tensor twin = map_parts(tensor, [&](const at::Tensor& part) {
          return same_view(storages_[position(part)].cpu, part);
        });
        if (op.parameters[i].written) written_.emplace_back(tensor, twin);
        return twin;
      });
    }
  }

  // The kernel may have resized what it wrote.
  void write_back(const trace::Operator& op) {
    for (int i = 0; i < length(storages_); ++i) {
      const auto& [ours, cpu] = storages_[i];
      if (cpu.data() == buffers_[i]->residence.block.get()) continue;
      trace::versions::swap_memory(*ours.unsafeGetStorageImpl(),
                                   *device_copy(cpu).unsafeGetStorageImpl());
    }
    for (const auto& [tensor, twin] : written_) {
      c10::TensorImpl& ours = *tensor.unsafeGetTensorImpl();
      if (tensor.layout() != at::kStrided) {
        ours.shallow_copy_from(to_device(op, twin).getIntrusivePtr());
      } else if (trace::layout_of(tensor) != trace::layout_of(twin)) {
        ours.set_sizes_and_strides(twin.sizes(), twin.strides(), twin.storage_offset());
      }
    }
  }

  at::Tensor to_device(const trace::Operator& op, const at::Tensor& result) {
    TORCH_CHECK_NOT_IMPLEMENTED(
        !result.is_mkldnn() && !result.is_quantized() && !result.is_nested(),
        "the lazuli device holds only dense and sparse tensors, and ", op.name, " makes a ",
        result.is_quantized() ? "quantized"
        : result.is_nested()  ? "nested"
                              : c10::str(result.layout()),
        " one");
    if (!result.is_cpu()) return result;
    return map_parts(result, [&](const at::Tensor& part) {
      for (const auto& [ours, cpu] : storages_) {
        if (cpu.is_alias_of(part.storage())) return same_view(ours, part);
      }
      storages_.push_back({device_copy(part.storage()), part.storage()});
      return same_view(storages_.back().ours, part);
    });
  }

 private:
  struct Pair {
    c10::Storage ours, cpu;
  };

  [[nodiscard]] int position(const at::Tensor& tensor) const {
    const auto same = [&](const Pair& pair) { return pair.ours.is_alias_of(tensor.storage()); };
    return static_cast<int>(std::ranges::find_if(storages_, same) - storages_.begin());
  }

  Small<Pair> storages_;
  Small<BufferRef> buffers_;
  Small<std::pair<at::Tensor, at::Tensor>> written_;
};

void run_now(const trace::Operator& op, torch::jit::Stack& stack, Ending::Cause cause) {
  const std::span<c10::IValue> arguments = std::span(stack).last(op.parameters.size());
  const Small<c10::IValue> originals(arguments.begin(), arguments.end());
  Twins twins(op, arguments, cause);
  const Source* source = runtime::ledger::reach_line();
  {
    const trace::PlainDispatch plain;
    if (!trace::draw_faster(op, stack) && !coalesce_rows(op, stack)) op.handle->callBoxed(stack);
  }
  twins.write_back(op);
  const std::span<c10::IValue> returns = std::span(stack).last(op.returned_parameters.size());
  for (int i = 0; i < length(returns); ++i) {
    const int parameter = op.returned_parameters[i];
    if (parameter >= 0 && op.parameters[parameter].written) {
      returns[i] = originals[parameter];
    } else if (i == 0 || !op.has(trace::kHostSizes)) {
      returns[i] = map_tensors(
          returns[i], [&](const at::Tensor& result) { return twins.to_device(op, result); });
    }
  }
  const auto kind = cause == Ending::Library ? runtime::ledger::Library : runtime::ledger::Fallback;
  runtime::ledger::end_lap(kind, op.name, source);
}

}  // namespace

// A call that raises has not fallen back, so in strict mode its own error comes first.
void run_now_counted(const trace::Operator& op, torch::jit::Stack& stack, bool library) {
  const host::AtWork at_work;
  if (run_as_cuda_would(op, stack) || record_in_real_parts(op, stack) || record_fourier(op, stack))
    return;
  const std::string call = library ? "" : describe(op, std::span(stack).last(op.parameters.size()));
  run_now(op, stack, library ? Ending::Library : Ending::Fallback);
  if (op.in_place && !op.returned_parameters.empty() && stack.back().isTensor())
    return_to_mesh(stack.back().toTensor());
  if (!library) runtime::refuse_if_strict(call);
  runtime::count_route(library ? trace::Route::Library : trace::Route::Fallback, op.name, call);
}

at::Tensor on_host(const at::Tensor& tensor, bool written) {
  State& state = state_of(tensor.storage());
  const int64_t end =
      tensor.storage_offset() * tensor.element_size() + trace::layout_of(tensor).span_bytes();
  TORCH_CHECK(tensor.numel() == 0 || end <= state.bytes, "a tensor reaches beyond its storage of ",
              state.bytes, " bytes");
  const bool overwritten = written && tensor.nbytes() == static_cast<size_t>(state.bytes);
  const BufferRef buffer = step::acquire({{{&state, written, overwritten}}},
                                         {written ? Ending::HostWrite : Ending::HostRead})[0];
  return same_view(host_storage(buffer, state.bytes), tensor);
}

at::Tensor upload(const at::Tensor& cpu) {
  const trace::PlainDispatch plain;
  return cpu.to(the_device());
}

void gather_on_device(const trace::Operator& op, std::span<c10::IValue> arguments) {
  for (int i = 0; i < length(arguments); ++i) {
    c10::IValue& value = arguments[i];
    if (value.isOptionalTensorList()) {
      c10::List<std::optional<at::Tensor>> moved;
      for (std::optional<at::Tensor> index : value.toOptionalTensorList()) {
        if (index && index->defined() && index->is_cpu()) *index = upload(*index);
        moved.push_back(index);
      }
      value = moved;
      continue;
    }
    for (const c10::IValue& item : value.isList() ? value.toListRef() : c10::ArrayRef(value)) {
      if (!item.isTensor() || !item.toTensor().defined() || is_ours(item.toTensor())) continue;
      const at::Tensor& tensor = item.toTensor();
      const bool is_size =
          op.parameters[i].name.ends_with("lengths") || op.parameters[i].name == "batch_sizes";
      TORCH_CHECK(tensor.is_cpu() && (tensor.dim() == 0 || is_size),
                  "Expected all tensors to be on the same device, but found at least two devices, "
                  "lazuli:0 and ",
                  tensor.device(), " (argument '", op.parameters[i].name, "' of ", op.name, ")");
    }
  }
}

}  // namespace lazuli::device
