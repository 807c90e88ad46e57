#include "packager/packager.h"

#include "base/error.h"
#include "base/serialize.h"
#include "cpu/jit/machine.h"
#include "executor/run.h"
#include "packager/blobs.h"
#include "packager/plans.h"
#include "packager/targets.h"

namespace lazuli::packager {
namespace {

using package::Binding;

package::Port port_for(const Tensor& tensor, bool written) {
  // DLPack's codes, in the order of ir::DType.
  constexpr std::array<uint8_t, 10> kCodes{6, 1, 0, 0, 0, 0, 2, 4, 2, 2};
  return {tensor.name, kCodes[static_cast<int>(tensor.dtype)],
          static_cast<uint8_t>(8 * size_of(tensor.dtype)), tensor.shape, written};
}

package::Signature signature_of(const Example& example) {
  package::Signature signature{.structure = example.structure, .params = example.params};
  for (int i = 0; i < length(example.inputs); ++i) {
    const auto is_it = [&](const ir::Output& output) {
      return output.replaces == example.input_numbers[i];
    };
    signature.inputs.push_back(
        port_for(example.inputs[i], std::ranges::any_of(example.graph.outputs, is_it)));
  }
  for (const Tensor& output : example.outputs) signature.outputs.push_back(port_for(output, true));
  return signature;
}

plan::Image image_of(const cpu::KernelSpec& spec, const loops::Target& target) {
  return cpu::link(compile_kernel(spec, target, cpu::Form::Object));
}

// Packs weights for any target, with its own packing kernels compiled for this machine.
class WeightPacker {
 public:
  WeightPacker(const Plans& plans, const Options& options)
      : plans_(plans),
        imitation_(imitation_of(plans.target, options)),
        code_(plans.kernels.entries().size()) {}

  std::string operator()(const Planned& planned, const plan::Weight& weight, const Words& params,
                         std::string_view source) {
    std::vector<executor::Code> kernels(planned.kernels.size());
    const auto need = [&](int32_t kernel) {
      const int32_t number = planned.kernels[kernel];
      if (!code_[number])
        code_[number] = executor::load(image_of(plans_.kernels.entries()[number].spec, imitation_));
      kernels[kernel] = code_[number];
    };
    need(weight.packing.nest.kernel);
    for (const plan::Nest::Staged& staged : weight.packing.nest.staged) need(staged.kernel);
    std::vector<char*> inputs(weight.place.index + 1);
    inputs.back() = const_cast<char*>(source.data());
    std::string panels(weight.packing.bytes(), 0);
    executor::pack(weight.packing, kernels, {executor::openmp_crew(), inputs, {}, params},
                   panels.data());
    return panels;
  }

 private:
  const Plans& plans_;
  const loops::Target imitation_;
  std::vector<executor::Code> code_;
};

class Packager {
 public:
  Packager(int descriptor, std::span<const Example> examples, std::span<const Held> held,
           const Options& options)
      : examples_(examples), held_(held), options_(options), blobs_(descriptor) {}

  void run() {
    index_.threads = options_.threads;
    for (const Example& example : examples_) index_.signatures.push_back(signature_of(example));
    for (const Held& tensor : held_)
      bindings_.push_back(tensor.is_state ? add_state(tensor) : Binding());
    for (const std::string& name : options_.targets) add_target(name);
    // Within an architecture, each level has all features of those below it.
    std::ranges::sort(index_.variants, std::greater(), [](const package::Variant& variant) {
      return std::pair(variant.features.size(), variant.code);
    });
    blobs_.finish(std::move(index_));
  }

 private:
  Binding add_state(const Held& tensor) {
    const bool is_zero = tensor.bytes.find_first_not_of('\0') == std::string_view::npos;
    index_.states.push_back(
        {tensor.name, std::ssize(tensor.bytes), is_zero ? -1 : blobs_.add(tensor.bytes)});
    return {Binding::State, length(index_.states) - 1};
  }

  // An extension gets a variant only if some kernel uses it. The host needs only its best.
  void add_target(const std::string& name) {
    std::vector<std::pair<package::Variant, Plans>> distinct;
    for (Candidate& candidate : candidates_for(name, options_)) {
      Plans plans(examples_, candidate.target);
      if (!distinct.empty() && plans.has_same_kernels(distinct.back().second)) continue;
      if (name == "host") distinct.clear();
      distinct.emplace_back(std::move(candidate.variant), std::move(plans));
    }
    for (auto& [variant, plans] : distinct) {
      if (std::ranges::count(index_.variants, variant.name, &package::Variant::name) > 0) continue;
      variant.code = blobs_.add(serialize(code_for(plans)));
      index_.variants.push_back(std::move(variant));
    }
  }

  package::Code code_for(const Plans& plans) {
    const auto kernels = plans.kernels.entries();
    package::Code code{std::vector<plan::Image>(kernels.size())};
    executor::Team::gather(executor::openmp_crew(), options_.compile_threads,
                           [&](executor::Team& team) {
                             team.run(team.size(), length(kernels), [&](int64_t i, int /*thread*/) {
                               code.images[i] = image_of(kernels[i].spec, plans.target);
                             });
                           });
    WeightPacker packer(plans, options_);
    packed_.clear();
    for (const Planned& planned : plans.all)
      code.schedules.push_back(schedule_for(planned, packer));
    return code;
  }

  package::Schedule schedule_for(const Planned& planned, WeightPacker& packer) {
    const Example& example = examples_[planned.example];
    package::Schedule schedule{
        .signature = planned.example, .plan = planned.plan, .kernels = planned.kernels};
    assume_packed(schedule.plan.body);
    std::vector<int> held_at(planned.plan.inputs, -1);
    for (int i = 0; i < length(held_); ++i) {
      if (example.held_numbers[i] >= 0) held_at[example.held_numbers[i]] = i;
    }
    for (const plan::Weight& weight : planned.plan.weights) {
      schedule.weights.push_back(packed_blob(planned, weight, held_at[weight.place.index], packer));
    }
    schedule.inputs.resize(planned.plan.inputs);
    for (const int input : inputs_read(schedule.plan)) {
      if (held_at[input] >= 0) schedule.inputs[input] = plain_binding(held_at[input]);
    }
    for (int i = 0; i < length(example.inputs); ++i)
      schedule.inputs[example.input_numbers[i]] = {Binding::Input, i};
    for (const ir::Output& output : example.graph.outputs)
      schedule.outputs.push_back(output.replaces >= 0 ? schedule.inputs[output.replaces]
                                                      : Binding());
    for (int i = 0; i < length(example.outputs); ++i) {
      const int number = example.output_numbers[i];
      if (number >= 0) schedule.outputs[number] = {Binding::Output, i};
    }
    return schedule;
  }

  Binding plain_binding(int held) {
    Binding& binding = bindings_[held];
    if (binding.kind == Binding::Unused)
      binding = {Binding::Constant, blobs_.add(held_[held].bytes)};
    return binding;
  }

  int32_t packed_blob(const Planned& planned, const plan::Weight& weight, int held,
                      WeightPacker& packer) {
    LAZULI_ASSERT(held >= 0 && !held_[held].is_state);
    const Words& params = examples_[planned.example].params;
    Words key = weight.recipe;
    key.insert(key.end(), {held, weight.place.offset});
    for (const auto [param, bytes] : weight.place.moves) key.back() += params[param] * bytes;
    if (const auto found = packed_.find(key); found != packed_.end()) return found->second;
    return packed_[key] = blobs_.add(packer(planned, weight, params, held_[held].bytes));
  }

  std::span<const Example> examples_;
  std::span<const Held> held_;
  const Options& options_;
  Blobs blobs_;
  package::Index index_;
  std::vector<Binding> bindings_;    // For each held tensor, once it is in the file.
  std::map<Words, int32_t> packed_;  // The blobs of the current variant, by their recipes.
};

}  // namespace

void write(int descriptor, std::span<const Example> examples, std::span<const Held> held,
           const Options& options) {
  Packager(descriptor, examples, held, options).run();
}

}  // namespace lazuli::packager
