// Walks a trace, and lowers each call into one graph.
#include "lower/lower.h"

#include "base/memory.h"
#include "lower/call.h"

namespace lazuli::lower {
namespace {

int64_t digit_of(const Assumptions::Digit& digit, ir::Word offset) {
  return digit.radix == 0 ? offset / digit.unit : offset / digit.unit % digit.radix;
}

void add_check(Call& call, const trace::Requirement& requirement) {
  Value x = call.read(*call.signature.tensors[requirement.tensor]);
  if (requirement.nonzero) {
    check(eq(x, 0));
    return;
  }
  x = x.to(is_float(x.dtype()) ? widened(x.dtype()) : DType::I64);
  Value allowed = (x >= requirement.low) & (x <= requirement.high);
  if (requirement.also_allowed) allowed = allowed | eq(x, *requirement.also_allowed);
  check(~allowed);
}

bool serves(const Lowering* lowering, const Signature& signature) {
  return lowering != nullptr && lowering->enabled &&
         (!lowering->accepts || lowering->accepts(signature));
}

const Lowering* lowering_of(const Signature& signature, Venue venue) {
  const std::string& family = signature.op->family;
  const Lowering* own = venue != Venue::Host ? Registry::off_host().find(family) : nullptr;
  const Lowering* usual = Registry::instance().find(family);
  // A package has the host's kernels, and needs others only for what the host leaves to ATen.
  if (serves(own, signature) && (venue != Venue::Package || !serves(usual, signature))) return own;
  const bool only_slower = venue != Venue::Host && serves(usual, signature);
  return signature.route == trace::Route::Generated || only_slower ? usual : nullptr;
}

void lower_node(Call& call, const trace::SignatureRef& signature, Venue venue) {
  const Lowering* lowering = lowering_of(*signature, venue);
  if (venue == Venue::Cudnn && goes_to_cudnn(*signature)) {
    const Lowering* fused = Registry::cudnn().find(signature->op->family);
    if (!fused->declines(call)) lowering = fused;
  }
  if (lowering == nullptr || (lowering->declines && lowering->declines(call))) {
    lower_as_extern(call, signature);
    return;
  }
  bool has_work = call.num_results() == 0;
  for (int i = 0; i < call.num_results(); ++i) has_work |= call.wants(i);
  if (!has_work) return;
  const Values values = lowering->build(call);
  for (int i = 0; i < length(values); ++i) call.give(i, values[i]);
}

}  // namespace

bool Assumptions::hold(std::span<const ir::Word> params) const {
  // A float's word has the sign of its value.
  return std::ranges::all_of(positive, [&](int param) { return params[param] > 0; }) &&
         std::ranges::all_of(fixed, [&](const auto& f) { return params[f.first] == f.second; }) &&
         std::ranges::all_of(
             digits, [&](const Digit& d) { return digit_of(d, params[d.param]) <= d.most; });
}

void Assumptions::append_digits(std::vector<ir::Word>& params) const {
  for (const Digit& digit : digits) params.push_back(digit_of(digit, params[digit.param]));
}

Lowered lower(const trace::Trace& trace, const std::vector<bool>& varying, Venue venue) {
  constexpr size_t kTypicalNodesPerOperator = 10;
  Lowered lowered;
  ir::Graph& graph = lowered.graph;
  memory::reserve(graph.nodes, trace.nodes.size() * kTypicalNodesPerOperator);
  graph.num_inputs = length(trace.slots);
  Params params(trace.params, varying, lowered.assumptions);
  ir::Shardings& shardings = lowered.shardings;
  shardings.has_mesh = venue >= Venue::OffHost && trace.has_mesh();
  std::vector<Storage> storages;
  storages.reserve(trace.slots.size());
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    storages.emplace_back(graph, params, trace.slots[slot], trace.slots[slot].input ? slot : -1,
                          shardings.has_mesh);
    if (venue >= Venue::OffHost) shardings.inputs.push_back(trace.slots[slot].sharding);
  }
  for (int node = 0; node < length(trace.nodes); ++node) {
    const ir::Id first = graph.size();
    Call call(graph, params, storages, trace, node, venue >= Venue::OffHost);
    for (const trace::Requirement& requirement : call.signature.requirements) {
      if (!trace.nodes[node].checked) add_check(call, requirement);
    }
    lower_node(call, trace.nodes[node].signature, venue);
    for (ir::Id id = first; id < graph.size(); ++id) graph[id].origin = node;
  }
  for (int slot = 0; slot < length(trace.slots); ++slot) {
    const trace::Slot& info = trace.slots[slot];
    if (!info.is_output() || info.bytes == 0) continue;
    graph.outputs.push_back({storages[slot].contents().id(), info.input ? slot : -1});
    lowered.output_slots.push_back(slot);
    if (venue >= Venue::OffHost) shardings.outputs.push_back(storages[slot].sharding());
  }
  return lowered;
}

bool is_lowered(const Signature& signature, Venue venue) {
  return lowering_of(signature, venue) != nullptr;
}

bool goes_to_cudnn(const Signature& signature) {
  return serves(Registry::cudnn().find(signature.op->family), signature);
}

void classify(Signature& signature) {
  const Lowering* lowering = Registry::instance().find(signature.op->family);
  if (serves(lowering, signature)) {
    const bool is_slower = lowering->is_slower && lowering->is_slower(signature);
    signature.route = is_slower ? trace::Route::Library : trace::Route::Generated;
    signature.may_fail = lowering->may_fail;
    if (lowering->requirements) signature.requirements = lowering->requirements(signature);
    return;
  }
  // Indexing with a mask has a shape that depends on data.
  const bool masked = std::ranges::any_of(signature["indices"].items, [](const Argument& index) {
    return index.layout.dtype == c10::kBool || index.layout.dtype == c10::kByte;
  });
  signature.traceable &= !masked;
  signature.route =
      signature.op->library || masked ? trace::Route::Library : trace::Route::Fallback;
  signature.may_fail = !signature.op->library;
}

bool has_lowering(const std::string& family) {
  return Registry::instance().find(family) != nullptr;
}

void set_lowering_enabled(const std::string& family, bool enabled) {
  Lowering* lowering = Registry::instance().find(family);
  if (lowering == nullptr) throw std::invalid_argument("there is no lowering of " + family);
  lowering->enabled = enabled;
}

}  // namespace lazuli::lower
