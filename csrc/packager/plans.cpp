#include "packager/plans.h"

#include "cpu/jit/machine.h"
#include "package/schema.h"

namespace lazuli::packager {
namespace {

// Finds every place that a package stores of a plan.
struct InputFinder {
  std::set<int> inputs;

  template <class T>
  void member(int tag, T& value) {
    if constexpr (std::is_same_v<T, plan::Place>) {
      if (value.base == plan::Place::Input) inputs.insert(value.index);
    } else if constexpr (requires { describe(*this, value); }) {
      describe(*this, value);
    } else if constexpr (requires { value.has_value(); }) {
      if (value) member(tag, *value);
    } else if constexpr (requires { value.begin(); }) {
      for (auto& item : value) member(tag, item);
    }
  }

  template <class Kind>
  void kind(int tag, auto& item) {
    if (Kind* held = std::get_if<Kind>(&item)) member(tag, *held);
  }
};

int held_at(const Example& example, int input) {
  return static_cast<int>(std::ranges::find(example.held_numbers, input) -
                          example.held_numbers.begin());
}

}  // namespace

Plans::Plans(std::span<const Example> examples, const loops::Target& target) : target(target) {
  std::vector<loops::Program> programs;
  std::vector<cpu::Selection> selections;
  std::set<int> packed;
  for (const Example& example : examples) {
    verify(programs.emplace_back(make_program(example.graph, target)));
    selections.push_back(cpu::select(example.graph, programs.back(), target));
    for (const plan::Weight& weight : selections.back().plan.weights)
      packed.insert(held_at(example, weight.place.index));
  }
  for (int i = 0; i < length(examples); ++i) {
    const Example& example = examples[i];
    cpu::Selection& selection = selections[i];
    // Otherwise a decoding step would keep a second, plain copy of every weight beside the
    // prompt's.
    if (std::ranges::any_of(selection.streamed,
                            [&](int input) { return packed.contains(held_at(example, input)); })) {
      loops::Target with_weights = target;
      with_weights.has_packed_weights = true;
      selection = cpu::select(example.graph, programs[i], with_weights);
    }
    verify(selection.plan);
    Planned& planned = all.emplace_back(Planned{i, std::move(selection.plan)});
    for (const cpu::KernelTable::Entry& kernel : selection.kernels.entries())
      planned.kernels.push_back(kernels.request(kernel.spec));
    // A run has use only for the names of its checks.
    std::ranges::fill(planned.plan.names, "");
    plan::for_each_node(planned.plan.body, [&](const plan::Node& node) {
      if (!std::holds_alternative<plan::Check>(node.work)) return;
      const auto& origins = selection.notes[node.launch].origins;
      if (!origins.empty())
        planned.plan.names[node.launch] = example.origins[std::ranges::max(origins)];
    });
  }
}

bool Plans::has_same_kernels(const Plans& other) const {
  const auto texts = [](const Plans& plans) {
    std::vector<std::string> result;
    for (const cpu::KernelTable::Entry& kernel : plans.kernels.entries())
      result.push_back(compile_kernel(kernel.spec, plans.target, cpu::Form::LlvmIr));
    return result;
  };
  return texts(*this) == texts(other);
}

void assume_packed(plan::Seq& nodes) {
  plan::for_each_node(nodes, [](plan::Node& node) {
    auto* choice = std::get_if<plan::If>(&node.work);
    if (choice == nullptr || choice->flags.base != plan::Place::Packed) return;
    plan::Seq body = std::move(choice->body);
    node = body.size() == 1 ? std::move(body[0]) : plan::Node{std::move(body)};
  });
}

std::set<int> inputs_read(plan::Plan& plan) {
  InputFinder finder;
  describe(finder, plan);
  return std::move(finder.inputs);
}

}  // namespace lazuli::packager
