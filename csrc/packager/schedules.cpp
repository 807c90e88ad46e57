#include "packager/schedules.h"

#include "base/error.h"
#include "cpu/jit/machine.h"
#include "ir/routine.h"
#include "packager/targets.h"

namespace lazuli::packager {
namespace {

using package::Binding;

plan::Image image_of(const cpu::KernelSpec& spec, const loops::Target& target) {
  return cpu::link(compile_kernel(spec, target, cpu::Form::Object));
}

package::Routine::Kind kind_of(const ir::Routine& routine) {
  using enum package::Routine::Kind;
  static const std::map<std::string, package::Routine::Kind> kinds{
      {"argsort", Argsort}, {"fourier", Fourier}, {"cond", Cond}, {"while_loop", While}};
  return kinds.at(routine.routine);
}

}  // namespace

Scheduler::Scheduler(const loops::Target& target, const Options& options,
                     std::span<const Held> held, std::span<Binding> bindings, Blobs& blobs)
    : target_(target),
      imitation_(imitation_of(target, options)),
      compile_threads_(options.compile_threads),
      held_(held),
      bindings_(bindings),
      blobs_(blobs) {}

package::Schedule Scheduler::operator()(const Example& example, Planned& planned) {
  package::Schedule schedule{.plan = std::move(planned.plan), .params = example.params};
  for (const cpu::KernelTable::Entry& kernel : planned.kernels.entries())
    schedule.kernels.push_back(kernels_.request(kernel.spec));
  for (const plan::Weight& weight : schedule.plan.weights)
    schedule.weights.push_back(packed_blob(example, schedule, weight));
  schedule.inputs.resize(schedule.plan.inputs);
  for (int held = 0; held < length(held_); ++held) {
    const int input = example.held_numbers[held];
    if (planned.inputs_read.contains(input)) schedule.inputs[input] = plain_binding(held);
  }
  for (int i = 0; i < length(example.inputs); ++i)
    schedule.inputs[example.input_numbers[i]] = {Binding::Input, i};
  for (const ir::Output& output : example.graph.outputs)
    schedule.outputs.push_back(output.replaces >= 0 ? schedule.inputs[output.replaces] : Binding());
  for (int i = 0; i < length(example.outputs); ++i) {
    const int number = example.output_numbers[i];
    if (number >= 0) schedule.outputs[number] = {Binding::Output, i};
  }
  for (const auto& call : example.graph.externs) {
    package::Routine& stored = schedule.routines.emplace_back();
    const auto* routine = dynamic_cast<const ir::Routine*>(call.get());
    if (routine == nullptr) continue;
    stored = {kind_of(*routine), {routine->sizes.begin(), routine->sizes.end()}};
    for (const int64_t body : routine->bodies)
      stored.bodies.push_back((*this)(example.bodies[body], planned.bodies[body]));
  }
  return schedule;
}

std::vector<plan::Image> Scheduler::images() const {
  const auto kernels = kernels_.entries();
  std::vector<plan::Image> images(kernels.size());
  executor::in_parallel(compile_threads_, length(kernels),
                        [&](int64_t i) { images[i] = image_of(kernels[i].spec, target_); });
  return images;
}

Binding Scheduler::plain_binding(int held) {
  Binding& binding = bindings_[held];
  if (binding.kind == Binding::Unused) binding = {Binding::Constant, blobs_.add(held_[held].bytes)};
  return binding;
}

int32_t Scheduler::packed_blob(const Example& example, const package::Schedule& schedule,
                               const plan::Weight& weight) {
  const int held = held_at(example, weight.place.index);
  LAZULI_ASSERT(held >= 0 && !held_[held].is_state);
  Words key = weight.recipe;
  key.insert(key.end(), {held, weight.place.offset});
  for (const auto [param, bytes] : weight.place.moves) key.back() += example.params[param] * bytes;
  if (const auto found = packed_.find(key); found != packed_.end()) return found->second;

  std::vector<executor::Code> kernels(schedule.kernels.size());
  const auto need = [&](int32_t kernel) {
    const int32_t number = schedule.kernels[kernel];
    executor::Code& code = packing_kernels_[number];
    if (!code) code = executor::load(image_of(kernels_.entries()[number].spec, imitation_));
    kernels[kernel] = code;
  };
  need(weight.packing.nest.kernel);
  for (const plan::Nest::Staged& staged : weight.packing.nest.staged) need(staged.kernel);
  std::vector<char*> inputs(weight.place.index + 1);
  inputs.back() = const_cast<char*>(held_[held].bytes.data());
  std::string panels(weight.packing.bytes(), 0);
  executor::pack(weight.packing, kernels, {executor::openmp_crew(), inputs, {}, example.params},
                 panels.data());
  return packed_[key] = blobs_.add(panels);
}

}  // namespace lazuli::packager
