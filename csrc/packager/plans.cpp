#include "packager/plans.h"

#include "cpu/jit/machine.h"
#include "packager/stored.h"

namespace lazuli::packager {
namespace {

void assume_packed(plan::Seq& nodes) {
  plan::for_each_node(nodes, [](plan::Node& node) {
    auto* choice = std::get_if<plan::If>(&node.work);
    if (choice == nullptr || choice->flags.base != plan::Place::Packed) return;
    plan::Seq body = std::move(choice->body);
    node = body.size() == 1 ? std::move(body[0]) : plan::Node{std::move(body)};
  });
}

// A run has use only for those of its checks.
void name_checks(cpu::Selection& selection, const Example& example) {
  std::ranges::fill(selection.plan.names, "");
  plan::for_each_node(selection.plan.body, [&](const plan::Node& node) {
    if (!std::holds_alternative<plan::Check>(node.work)) return;
    const auto& origins = selection.notes[node.launch].origins;
    if (!origins.empty())
      selection.plan.names[node.launch] = example.origins[std::ranges::max(origins)];
  });
}

}  // namespace

int held_at(const Example& example, int input) {
  const auto found = std::ranges::find(example.held_numbers, input);
  return found == example.held_numbers.end()
             ? -1
             : static_cast<int>(found - example.held_numbers.begin());
}

Planner::Planner(std::span<const Example> probes, const loops::Target& target, bool is_atomic)
    : target(target), is_atomic_(is_atomic) {
  for (const Example& probe : probes) survey(probe);
}

void Planner::survey(const Example& probe) {
  const cpu::Selection selection =
      cpu::select(probe.graph, make_program(probe.graph, target, is_atomic_), target);
  for (const plan::Weight& weight : selection.plan.weights)
    packed_.insert(held_at(probe, weight.place.index));
  for (const cpu::KernelTable::Entry& kernel : selection.kernels.entries())
    kernels_.request(kernel.spec);
  for (const Example& body : probe.bodies) survey(body);
}

Planned Planner::operator()(const Example& example) const {
  const loops::Program program = make_program(example.graph, target, is_atomic_);
  verify(program);
  cpu::Selection selection = cpu::select(example.graph, program, target);
  // Otherwise a decoding step would keep a second, plain copy of every weight beside the prompt's.
  if (std::ranges::any_of(selection.streamed,
                          [&](int input) { return packed_.contains(held_at(example, input)); })) {
    loops::Target with_weights = target;
    with_weights.has_packed_weights = true;
    selection = cpu::select(example.graph, program, with_weights);
  }
  verify(selection.plan);
  name_checks(selection, example);
  assume_packed(selection.plan.body);
  Planned planned{std::move(selection.plan), std::move(selection.kernels)};
  for_each_stored(planned.plan, [&]<class T>(int /*tag*/, const T& part) {
    if constexpr (std::is_same_v<T, plan::Place>) {
      if (part.base == plan::Place::Input) planned.inputs_read.insert(part.index);
    }
  });
  for (const Example& body : example.bodies) planned.bodies.push_back((*this)(body));
  return planned;
}

bool Planner::has_same_kernels(const Planner& other) const {
  const auto texts = [](const Planner& planner) {
    std::vector<std::string> result;
    for (const cpu::KernelTable::Entry& kernel : planner.kernels_.entries())
      result.push_back(compile_kernel(kernel.spec, planner.target, cpu::Form::LlvmIr));
    return result;
  };
  return texts(*this) == texts(other);
}

}  // namespace lazuli::packager
