// Runs the stages of the CPU back end in order, and wraps the plan as an executable.
#include "cpu/compile.h"

#include <iostream>

#include "base/error.h"
#include "base/settings.h"
#include "cpu/jit/host.h"
#include "cpu/jit/kernel_cache.h"
#include "cpu/jit/machine.h"
#include "cpu/select/select.h"
#include "cpu/weights.h"
#include "observe/host.h"
#include "observe/metrics.h"

namespace lazuli::cpu {
namespace {

// A plan and its kernels, as the rest of Lazuli sees an executable.
class CpuExecutable final : public ir::Executable {
 public:
  CpuExecutable(const ir::Graph& graph, Selection selection, const Target& target)
      : plan_(std::move(selection.plan)),
        kernels_(load_kernels(selection.kernels, target)),
        externs_(graph.externs),
        is_weight_(graph.num_inputs),
        replacement_(graph.num_inputs),
        streamed_(std::move(selection.streamed)),
        threads_(target.threads) {
    described_.reserve(plan_.names.size());
    for (int i = 0; i < length(plan_.names); ++i) {
      Selection::Note& note = selection.notes[i];
      described_.push_back(
          {std::move(plan_.names[i]), std::move(note.origins), note.flops, note.bytes});
    }
    plan::for_each_node(plan_.body, [&](const plan::Node& /*node*/) { ++nodes_; });
    for (const plan::Weight& weight : plan_.weights) {
      // A narrow copy is not worth watching a CPU tensor for writes.
      if (weight.form == plan::Weight::Panels) is_weight_[weight.place.index] = true;
      if (weight.replaces_input && weight.source_end > Residence::kMostBytesKept)
        replacement_[weight.place.index] = &weight;
    }
  }

  [[nodiscard]] bool run(const ir::Invocation& invocation) const override {
    std::vector<char*> inputs(invocation.inputs.size());
    std::vector<std::shared_ptr<char>> kept(plan_.weights.size());
    {
      std::unique_lock lock(host::storage_mutex(), std::defer_lock);
      if (!kept.empty()) lock.lock();
      for (int i = 0; i < length(inputs); ++i)
        inputs[i] = address_of(i, invocation.inputs[i], kept);
    }
    for (const int input : streamed_) {
      if (Derived* derived = invocation.inputs[input].derived) derived->note_plain_read();
    }
    executor::Arguments arguments{executor::openmp_crew(), inputs, invocation.outputs,
                                  invocation.params, invocation.threads};
    std::vector<char*> weights(kept.size());
    const int64_t run_bytes = invocation.workspace != nullptr ? 0 : workspace_bytes();
    for (int i = 0; i < length(kept); ++i) {
      const plan::Weight& weight = plan_.weights[i];
      const ir::InputBuffer& input = invocation.inputs[weight.place.index];
      if (weight.form != plan::Weight::Panels) {
        const bool has_bf16 = weight.form == plan::Weight::Fp16 && kept[i - 1];
        if (input.derived != nullptr && !has_bf16) {
          kept[i] = kept_narrow(weight, *input.derived, input.offset, run_bytes,
                                inputs[weight.place.index]);
        }
      } else if (!kept[i] && input.derived != nullptr) {
        kept[i] =
            kept_panels(weight, *input.derived, input.offset, run_bytes, kernels_.code, arguments);
        // Its plain form goes before the next is packed.
        if (kept[i] && may_take_over(weight.place.index)) take_over(input, weight, kept[i]);
      }
      weights[i] = kept[i].get();
    }
    arguments.weights = weights;
    if (invocation.threads <= threads_) arguments.workspace = invocation.workspace;
    arguments.call = [&](int number, std::span<char* const> operands,
                         std::span<char* const> results) {
      return externs_[number]->run(operands, results, invocation.params);
    };
    if (invocation.around_kernel) {
      arguments.around = [&](int launch, const std::function<void()>& run) {
        invocation.around_kernel(launch, run);
      };
    }
    return executor::run(plan_, kernels_.code, arguments);
  }

  [[nodiscard]] bool may_take_over(int input) const override {
    return input < length(replacement_) && replacement_[input] != nullptr;
  }

  [[nodiscard]] bool derives_from(int input) const override {
    return input < length(is_weight_) && is_weight_[input];
  }

  [[nodiscard]] std::span<const ir::Kernel> kernels() const override { return described_; }

  [[nodiscard]] int64_t workspace_bytes() const override {
    return executor::workspace_bytes(plan_, threads_);
  }

  [[nodiscard]] size_t bytes() const override {
    // A node's lists take about half as much again as its struct.
    return kernels_.bytes + nodes_ * sizeof(plan::Node) * 3 / 2;
  }

 private:
  static void take_over(const ir::InputBuffer& input, const plan::Weight& weight,
                        const std::shared_ptr<char>& panels) {
    if (input.owner == nullptr) return;
    const std::scoped_lock lock(host::storage_mutex());
    if (!input.owner->is_private()) return;
    input.residence->remote = std::make_shared<PackedWeight>(weight, panels);
    input.residence->leave_host();
  }

  // Null if only its packed form exists, which then goes into `kept`.
  char* address_of(int number, const ir::InputBuffer& buffer,
                   std::span<std::shared_ptr<char>> kept) const {
    if (buffer.residence == nullptr || !may_take_over(number)) return buffer.data;
    const auto* held = dynamic_cast<const PackedWeight*>(buffer.residence->remote.get());
    if (held == nullptr || buffer.residence->on_host ||
        held->weight.recipe != replacement_[number]->recipe)
      return buffer.reclaim();
    kept[replacement_[number] - plan_.weights.data()] = held->panels;
    return nullptr;
  }

  plan::Plan plan_;
  LoadedKernels kernels_;
  std::vector<std::shared_ptr<const ir::ExternCall>> externs_;
  std::vector<bool> is_weight_;
  std::vector<const plan::Weight*> replacement_;  // For each input, or null.
  std::set<int> streamed_;
  int threads_;
  std::vector<ir::Kernel> described_;
  size_t nodes_ = 0;
};

Target target_for(const CompileOptions& options) {
  Target target = host(options.vector_bits);
  target.threads = options.threads;
  target.allows_winograd = options.winograd;
  target.narrows_weights = true;
  target.streams_inputs = options.streams_inputs;
  if (assumed_cache_bytes > 0) target.l2_bytes = assumed_cache_bytes;
  static const std::array has_math{executor::has_vector_math(16), executor::has_vector_math(32),
                                   executor::has_vector_math(64)};
  target.vector_math = has_math[target.vector_bytes / 32];
  return target;
}

struct Planned {
  loops::Program program;
  Selection selection;
};

Planned make_plan(const ir::Graph& graph, const Target& target) {
  Planned planned{make_program(graph, target), {}};
  verify(planned.program);
  planned.selection = select(graph, planned.program, target);
  verify(planned.selection.plan);
  return planned;
}

}  // namespace

bool outgrows_caches(int64_t bytes) { return host().outgrows_caches(bytes); }

bool has_bf16_products(const CompileOptions& options) {
  return host(options.vector_bits).multiplies_pairs;
}

Plan plan_for(const ir::Graph& graph, const CompileOptions& options) {
  static auto& fused_inplace = metrics::counter("fused_inplace");
  const Target target = target_for(options);
  Planned planned = make_plan(graph, target);
  fused_inplace += planned.program.fused_in_place;
  if (settings::debug.number() >= 4) std::cerr << to_text(planned.program);
  if (settings::debug.number() >= 3) std::cerr << to_text(planned.selection.plan);
  return [&graph, target, selection = std::move(planned.selection)]() mutable {
    return std::make_unique<CpuExecutable>(graph, std::move(selection), target);
  };
}

std::string listing(const ir::Graph& graph, const CompileOptions& options, const std::string& form,
                    bool example) {
  const Target target =
      example ? Target{.vector_bytes = 32, .threads = 2, .allows_winograd = options.winograd}
              : target_for(options);
  const auto [program, selection] = make_plan(graph, target);
  if (form == "loops") return to_text(program);
  if (form == "plan") return to_text(selection.plan);
  LAZULI_ASSERT(!example && (form == "llvm" || form == "assembly"));
  const bool assembly = form == "assembly";
  std::string text;
  for (int launch = 0, kernel = 0; launch < length(selection.notes); ++launch) {
    for (; kernel < selection.notes[launch].kernels; ++kernel) {
      text += (assembly ? "# " : "; ") + selection.plan.names[launch] + "\n";
      text += compile_kernel(selection.kernels.entries()[kernel].spec, target,
                             assembly ? Form::Assembly : Form::LlvmIr);
    }
  }
  return text;
}

}  // namespace lazuli::cpu
