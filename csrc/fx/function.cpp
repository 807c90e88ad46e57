// A call of a compiled graph: binds it to its arguments' sizes, runs it, and wraps the results.
#include "fx/function.h"

#include <c10/core/CPUAllocator.h>
#include <llvm/ADT/DenseMap.h>

#include "base/settings.h"
#include "device/device.h"
#include "device/step.h"
#include "fx/watch.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/execute.h"
#include "runtime/inputs.h"
#include "runtime/routes.h"
#include "trace/invoke.h"
#include "trace/overlap.h"
#include "trace/probe.h"
#include "xla/arrays.h"

namespace lazuli::fx {
namespace {

// Bindings that one function keeps; the trace cache may hold more of their executables.
constexpr int64_t kMaxBindings = 256;
constexpr int64_t kCallsBetweenSweeps = 64;

c10::Storage storage_of(Residence residence, int64_t bytes, bool on_device) {
  if (on_device) {
    c10::Storage storage = device::new_storage(bytes);
    device::state_of(storage).sharding = xla::sharding_of(residence);
    device::state_of(storage).buffer = std::make_shared<device::Buffer>(std::move(residence));
    return storage;
  }
  residence.fetch();
  char* data = residence.block.release();
  return {c10::Storage::use_byte_size_t(),
          static_cast<size_t>(bytes),
          {data, data, memory::release, at::kCPU},
          c10::GetCPUAllocator(),
          true};
}

bool has_refused_number(const trace::Trace& trace) {
  for (int node = 0; node < length(trace.nodes); ++node) {
    const trace::Signature& signature = *trace.nodes[node].signature;
    if (signature.route == trace::Route::Generated &&
        refuses_numbers(signature, trace.params_of(node))) {
      return true;
    }
  }
  return false;
}

// One call of a binding: finds the memory of its tensors, runs it, and wraps the results.
class Run {
 public:
  // The caller holds the GIL.
  Run(const Function::Binding& binding, std::span<const at::Tensor> given)
      : derived_(watch(given, binding.watched)),
        binding_(binding),
        fitted_(binding.compiled ? trace::Trace() : binding.trace),
        trace_(binding.compiled ? binding.trace : fitted_),
        given_(given),
        inputs_(given.begin(), given.end()),
        memory_(binding.trace.slots.size()),
        is_remote_(!binding.compiled) {
    for (trace::Slot& slot : fitted_.slots) slot.live |= slot.input;  // None may be donated.
    for (int k = 0; k < length(derived_); ++k) {
      const int i = binding.watched[k].input;
      memory_.buffers[i].derived = derived_[k].get();
      memory_.buffers[i].offset = byte_offset(given[i]);
    }
  }

  // An output that no operator writes gets its memory here too, before any input is overwritten.
  void find_memory(std::span<const Function::Output> outputs) {
    Small<int> on_device;
    for (int i = 0; i < length(inputs_); ++i) {
      if (binding_.rearranged[i] || inputs_[i].is_neg() || inputs_[i]._is_zerotensor())
        rearrange(i);
      const at::Tensor& input = inputs_[i];
      if (device::is_ours(input)) {
        on_device.push_back(i);
        continue;
      }
      TORCH_CHECK(input.is_cpu(),
                  "the lazuli backend takes CPU and lazuli tensors, but got one on ",
                  input.device());
      memory_.buffers[i].data =
          static_cast<char*>(trace_.slots[i].written ? input.mutable_data_ptr()
                                                     : const_cast<void*>(input.const_data_ptr()));
    }
    if (!on_device.empty()) acquire(on_device);
    for (const Function::Output& output : outputs) {
      const int slot = output.view.slot;
      const trace::Slot& info = binding_.trace.slots[slot];
      if (!info.input && (!info.written || info.bytes == 0) && !memory_.made[slot].has_contents()) {
        memory_.make(slot, info.bytes);
      }
    }
  }

  // Generated code takes its inputs to be apart, and may write one while another is still wanted.
  [[nodiscard]] bool written_inputs_overlap() const {
    if (binding_.written.empty()) return false;
    Small<trace::Extent, 8> extents;
    for (int i = 0; i < length(inputs_); ++i) {
      if (memory_.buffers[i].data == nullptr) continue;  // Its whole storage is one slot.
      const auto begin = reinterpret_cast<uintptr_t>(memory_.buffers[i].data);
      extents.push_back({begin, begin + trace_.slots[i].bytes, i, trace_.slots[i].written});
    }
    return any_clash(std::move(extents), [](const auto& /*a*/, const auto& /*b*/) { return true; });
  }

  // Returns what it ran.
  runtime::CompiledRef execute(runtime::CompiledRef compiled) {
    std::optional<runtime::FittedInputs> fitted;
    const auto finish = [&] {
      if (!fitted) return;
      const std::scoped_lock lock(host::storage_mutex());
      fitted.reset();
    };
    if (!compiled) {
      std::unique_lock lock(host::storage_mutex());
      fitted.emplace(fitted_, memory_);
      lock.unlock();
      compiled = runtime::find_or_compile(fitted_);
    }
    runtime::Outcome outcome =
        runtime::execute(trace_, compiled, memory_, {runtime::Ending::Compile});
    finish();
    for (int k = 0; is_remote_ && k < length(buffers_); ++k) {
      const std::scoped_lock lock(host::storage_mutex());
      // Its storage and this run are all that refer to it.
      if (buffers_[k].use_count() == 2 && states_[k]->users.empty())
        buffers_[k]->residence.leave_host();
    }
    for (const int i : binding_.written) {
      if (!inputs_[i].is_same(given_[i])) trace::copy_into(given_[i], inputs_[i]);
    }
    runtime::conclude(std::move(outcome));
    return compiled;
  }

  Small<at::Tensor> results(std::span<const Function::Output> outputs) {
    Small<at::Tensor> results;
    std::unordered_map<int, c10::Storage> storages;
    for (const auto& [view, on_device] : outputs) {
      const trace::Layout layout = view.bind(binding_.values);
      int64_t offset = binding_.values[view.offset];
      c10::Storage& storage = storages[view.slot];
      if (view.slot < length(inputs_)) {
        storage = inputs_[view.slot].storage();
        offset += byte_offset(inputs_[view.slot]) / layout.item_bytes();
      } else if (!storage) {
        storage = storage_of(std::move(memory_.made[view.slot]), trace_.slots[view.slot].bytes,
                             on_device);
      }
      results.push_back(trace::tensor_on(storage, layout, offset));
    }
    return results;
  }

 private:
  static int64_t byte_offset(const at::Tensor& tensor) {
    return tensor.storage_offset() * tensor.element_size();
  }

  // Replaces an input by a copy that lies as it was traced.
  void rearrange(int i) {
    const trace::Layout& layout = binding_.input_layouts[i];
    const int64_t bytes = layout.span_bytes();
    inputs_[i] = trace::tensor_on(storage_of({memory::block(bytes)}, bytes, false), layout);
    trace::copy_into(inputs_[i], given_[i]);
    memory_.buffers[i].derived = nullptr;
  }

  void acquire(std::span<const int> on_device) {
    Small<device::step::Use> uses;
    for (const int i : on_device) {
      uses.push_back({&device::state_of(inputs_[i].storage()), trace_.slots[i].written});
      uses.back().anywhere = is_remote_;
      states_.push_back(uses.back().state);
    }
    buffers_ = device::step::acquire(uses, {runtime::Ending::CompileInput});
    llvm::SmallDenseMap<const device::State*, int> first_slots;
    std::vector<Part> parts;
    for (int k = 0; k < length(uses); ++k) {
      const int i = on_device[k];
      device::Buffer& buffer = *buffers_[k];
      const int64_t offset = byte_offset(inputs_[i]);
      if (!is_remote_ || buffer.shared) {
        memory_.buffers[i] = {buffer.residence.block.get() + offset,
                              buffer.shared ? nullptr : &buffer.derived, offset};
        continue;
      }
      const int whole = first_slots.try_emplace(states_[k], i).first->second;
      memory_.buffers[i] = {};
      memory_.buffers[whole] = {nullptr, &buffer.derived, 0, &buffer.residence};
      if (whole != i || states_[k]->bytes != trace_.slots[i].bytes)
        parts.push_back({i, whole, offset, states_[k]->bytes});
    }
    if (!parts.empty()) widen_to_storages(parts);
    if (first_slots.empty()) return;
    const std::scoped_lock lock(host::storage_mutex());
    for (const auto& [state, slot] : first_slots)
      fitted_.slots[slot].sharding = device::step::stored_sharding(*state);
  }

  struct Part {
    int slot, whole;
    int64_t offset, bytes_of_whole;
  };

  // The back end holds whole storages, so that is what the trace has to read and write.
  void widen_to_storages(std::span<const Part> parts) {
    std::vector<const Part*> part_of(fitted_.slots.size());
    for (const Part& part : parts) {
      part_of[part.slot] = &part;
      const bool written = std::exchange(fitted_.slots[part.slot], {}).written;
      trace::Slot& whole = fitted_.slots[part.whole];
      whole = {part.bytes_of_whole, true, written || whole.written, true};
    }
    for (const trace::Trace::Node& node : fitted_.nodes) {
      for (const trace::Argument* tensor : node.signature->tensors) {
        int32_t& slot = fitted_.wiring[node.first_slot + tensor->tensor];
        const Part* part = part_of[slot];
        if (part == nullptr) continue;
        fitted_.params[node.first_param + tensor->param] +=
            part->offset / tensor->layout.item_bytes();
        slot = part->whole;
      }
    }
  }

  // It comes first, since `watch` counts the references to the inputs.
  Small<std::shared_ptr<Derived>, 0> derived_;
  const Function::Binding& binding_;
  trace::Trace fitted_;
  const trace::Trace& trace_;
  std::span<const at::Tensor> given_;
  Small<at::Tensor, 8> inputs_;
  trace::Memory memory_;
  bool is_remote_;
  Small<device::BufferRef> buffers_;    // They keep alive what `memory_` points to.
  Small<const device::State*> states_;  // Of those.
};

}  // namespace

Function::BindingRef Function::find(Words& key, std::span<const at::Tensor> tensors) {
  key.push_back(runtime::fingerprint());
  for (const at::Tensor& tensor : tensors) {
    key.push_back(tensor.dim() << 8 | static_cast<int64_t>(tensor.scalar_type()));
    key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
    key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
  }
  static auto& hits = metrics::counter("cache_hits");
  const std::scoped_lock lock(mutex_);
  const BindingRef* found = bindings_.find(key);
  if (found == nullptr) return nullptr;
  ++hits;
  return *found;
}

Function::BindingRef Function::bind(const Words& key, std::span<const at::Tensor> tensors,
                                    Words values, DimsRef unsigned_terms) {
  const host::AtWork at_work;
  TORCH_CHECK(tensors.size() == inputs_.size(), "the compiled graph takes ", inputs_.size(),
              " tensors, not ", tensors.size());
  auto binding = std::make_shared<Binding>();
  std::vector<View> views;
  for (int i = 0; i < length(inputs_); ++i) {
    const trace::Layout& layout = binding->input_layouts.emplace_back(inputs_[i].view.bind(values));
    TORCH_CHECK(
        tensors[i].scalar_type() == layout.dtype && to_dims(tensors[i].sizes()) == layout.sizes,
        "input ", i, " of the compiled graph was traced as ", layout.dtype,
        c10::IntArrayRef(layout.sizes.data(), layout.sizes.size()), ", but is ",
        tensors[i].scalar_type(), tensors[i].sizes());
    binding->rearranged.push_back(!trace::layout_of(tensors[i]).lies_as(layout));
    views.push_back(inputs_[i].view);
  }
  for (const Output& output : outputs_) views.push_back(output.view);
  binding->trace = graph_.bind(values, views, unsigned_terms);
  binding->values = std::move(values);
  // Tracing lets a number pass that overflows its type. The replay raises at that operator.
  if (has_refused_number(binding->trace)) {
    binding->compiled = runtime::replayed();
  } else if (!runtime::backend_has_own_memory()) {
    binding->compiled = runtime::find_or_compile(binding->trace);
  }
  for (int i = 0; i < length(inputs_); ++i) {
    const bool written = binding->trace.slots[i].written;
    if (written) binding->written.push_back(i);
    const bool is_copied = binding->compiled ? binding->compiled->derives_from(i) : !written;
    if (inputs_[i].is_weight && !binding->rearranged[i] && is_copied)
      binding->watched.push_back({i, inputs_[i].frozen});
  }
  for (const trace::Trace::Node& node : binding->trace.nodes) {
    if (node.signature->route != trace::Route::Generated)
      binding->run_by_aten.push_back(node.signature);
  }
  const std::scoped_lock lock(mutex_);
  bindings_.put(key, binding);
  bindings_.trim(std::clamp<int64_t>(settings::cache_size.number(), 1, kMaxBindings));
  return binding;
}

Small<at::Tensor> Function::run(const Binding& binding, std::span<const at::Tensor> tensors,
                                Unlocked unlocked) const {
  static auto& input_time = metrics::timer("graph_inputs");
  static auto& output_time = metrics::timer("graph_outputs");
  std::optional<metrics::Stopwatch> stopwatch(std::in_place, input_time);
  static std::atomic<int64_t> calls = 0;
  if (++calls % kCallsBetweenSweeps == 0) forget_dead_storages();
  for (const trace::SignatureRef& signature : binding.run_by_aten) runtime::announce(*signature);
  if (binding.compiled) runtime::report_defect(*binding.compiled);

  Run run(binding, tensors);
  bool overlapping = false;
  runtime::CompiledRef ran;
  unlocked([&] {
    const host::AtWork at_work;
    const trace::PlainDispatch plain;
    run.find_memory(outputs_);
    overlapping = run.written_inputs_overlap();
    stopwatch.reset();
    ran = run.execute(overlapping ? runtime::replayed() : binding.compiled);
  });
  if (!binding.compiled) runtime::report_defect(*ran);
  if (overlapping)
    runtime::count_route(trace::Route::Fallback, "lazuli::overlap",
                         "a graph that writes an input which overlaps another");

  stopwatch.emplace(output_time);
  return run.results(outputs_);
}

}  // namespace lazuli::fx
