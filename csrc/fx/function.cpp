#include "fx/function.h"

#include <c10/core/CPUAllocator.h>

#include "base/settings.h"
#include "device/device.h"
#include "device/step.h"
#include "fx/watch.h"
#include "observe/metrics.h"
#include "runtime/execute.h"
#include "runtime/routes.h"
#include "trace/invoke.h"

namespace lazuli::fx {
namespace {

// Bindings that one function keeps; the trace cache may hold more of their executables.
constexpr int64_t kMaxBindings = 256;
constexpr int64_t kCallsBetweenSweeps = 64;

bool lies_as(const at::Tensor& tensor, const trace::Layout& layout) {
  for (int dim = 0; dim < layout.rank(); ++dim) {
    if (layout.sizes[dim] > 1 && tensor.stride(dim) != layout.strides[dim])
      return layout.numel() == 0;
  }
  return true;
}

c10::Storage storage_of(memory::Block block, int64_t bytes, bool on_device,
                        Residence residence = {}) {
  if (on_device) {
    c10::Storage storage = device::new_storage(bytes);
    device::state_of(storage).buffer =
        std::make_shared<device::Buffer>(std::move(block), std::move(residence));
    return storage;
  }
  residence.fetch(block.get());
  char* data = block.release();
  return {c10::Storage::use_byte_size_t(),
          static_cast<size_t>(bytes),
          {data, data, memory::release, at::kCPU},
          c10::GetCPUAllocator(),
          true};
}

// Generated code takes its inputs to be apart, and may write one while another is still wanted.
bool written_inputs_overlap(const Function::Binding& binding, const trace::Memory& memory) {
  const auto overlap = [&](int a, int b) {
    const auto end = [&](int i) { return memory.buffers[i].data + binding.trace.slots[i].bytes; };
    return a != b && memory.buffers[a].data < end(b) && memory.buffers[b].data < end(a);
  };
  return std::ranges::any_of(binding.written, [&](int written) {
    for (int other = 0; other < length(binding.input_layouts); ++other) {
      if (overlap(written, other)) return true;
    }
    return false;
  });
}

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
                                    Words values) {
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
    binding->rearranged.push_back(!lies_as(tensors[i], layout));
    views.push_back(inputs_[i].view);
  }
  for (const Output& output : outputs_) views.push_back(output.view);
  binding->trace = graph_.bind(values, views);
  binding->values = std::move(values);
  binding->compiled = runtime::find_or_compile(binding->trace);
  for (int i = 0; i < length(inputs_); ++i) {
    const auto& executable = binding->compiled->executable;
    if (binding->trace.slots[i].written) binding->written.push_back(i);
    if (executable && !binding->rearranged[i] && executable->derives_from(i))
      binding->watched.push_back(i);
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
  runtime::report_defect(*binding.compiled);

  const trace::Trace& trace = binding.trace;
  trace::Memory memory(trace.slots.size());
  Small<std::shared_ptr<Derived>, 0> derived;
  for (const int i : binding.watched) {
    if (device::is_ours(tensors[i])) continue;
    memory.buffers[i].derived =
        derived.emplace_back(watch(tensors[i].storage(), inputs_[i].frozen)).get();
    memory.buffers[i].offset = tensors[i].storage_offset() * tensors[i].element_size();
  }

  Small<at::Tensor, 8> inputs(tensors.begin(), tensors.end());
  Small<device::BufferRef> buffers;
  bool overlapping = false;
  unlocked([&] {
    const trace::PlainDispatch plain;
    const auto& executable = binding.compiled->executable;
    const bool remote = executable && executable->has_own_memory();
    Small<device::step::Use> uses;
    for (int i = 0; i < length(inputs); ++i) {
      at::Tensor& input = inputs[i];
      if (binding.rearranged[i] || input.is_neg() || input._is_zerotensor()) {
        const trace::Layout& layout = binding.input_layouts[i];
        input = trace::tensor_on(
            storage_of(memory::block(layout.span_bytes()), layout.span_bytes(), false), layout);
        trace::copy_into(input, tensors[i]);
        memory.buffers[i].derived = nullptr;
      }
      if (device::is_ours(input)) {
        device::State& state = device::state_of(input.storage());
        // Only a whole storage can stay with the back end, and only if no other input shares it.
        const auto shares = [&](const at::Tensor& other) { return other.is_alias_of(input); };
        const bool stays = remote && state.bytes == trace.slots[i].bytes &&
                           std::ranges::count_if(tensors, shares) == 1;
        uses.push_back({&state, trace.slots[i].written, false, stays});
        continue;
      }
      TORCH_CHECK(input.is_cpu(),
                  "the lazuli backend takes CPU and lazuli tensors, but got one on ",
                  input.device());
      memory.buffers[i].data =
          static_cast<char*>(trace.slots[i].written ? input.mutable_data_ptr()
                                                    : const_cast<void*>(input.const_data_ptr()));
    }
    if (!uses.empty()) buffers = device::step::acquire(uses, {runtime::Ending::CompileInput});
    for (int i = 0, next = 0; next < length(buffers); ++i) {
      if (!device::is_ours(inputs[i])) continue;
      const bool stays = uses[next].anywhere;
      device::Buffer& buffer = *buffers[next++];
      const int64_t offset = inputs[i].storage_offset() * inputs[i].element_size();
      memory.buffers[i] = {buffer.block.get() + offset, &buffer.derived, offset,
                           stays ? &buffer.residence : nullptr};
    }

    overlapping = written_inputs_overlap(binding, memory);
    stopwatch.reset();
    runtime::Outcome outcome;
    const auto execute = [&] {
      outcome = runtime::execute(trace, overlapping ? runtime::replayed() : binding.compiled,
                                 memory, {runtime::Ending::Compile});
    };
    remote && !uses.empty() ? device::step::exclusively(execute) : execute();
    for (const int i : binding.written) {
      if (!inputs[i].is_same(tensors[i])) trace::copy_into(tensors[i], inputs[i]);
    }
    runtime::conclude(std::move(outcome));
  });
  if (overlapping)
    runtime::count_route(trace::Route::Fallback, "lazuli::overlap",
                         "a graph that writes an input which overlaps another");

  stopwatch.emplace(output_time);
  Small<at::Tensor> results;
  std::unordered_map<int, c10::Storage> storages;
  for (const auto& [view, on_device] : outputs_) {
    const trace::Layout layout = view.bind(binding.values);
    int64_t offset = binding.values[view.offset];
    c10::Storage& storage = storages[view.slot];
    if (view.slot < length(inputs)) {
      storage = inputs[view.slot].storage();
      offset += inputs[view.slot].storage_offset() * inputs[view.slot].element_size() /
                layout.item_bytes();
    } else if (!storage) {
      const int64_t bytes = trace.slots[view.slot].bytes;
      if (!memory.made[view.slot]) memory.make(view.slot, bytes);
      storage = storage_of(std::move(memory.made[view.slot]), bytes, on_device,
                           memory.residence_of(view.slot));
    }
    results.push_back(trace::tensor_on(storage, layout, offset));
  }
  return results;
}

}  // namespace lazuli::fx
