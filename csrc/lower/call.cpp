// Gives a lowering the operands of one ATen call, by their schema names.
#include "lower/call.h"

#include "base/error.h"

namespace lazuli::lower {
namespace {

using c10::ScalarType;

ScalarType promote(ScalarType a, ScalarType b) {
  if (a == ScalarType::Undefined) return b;
  return b == ScalarType::Undefined ? a : c10::promoteTypes(a, b);
}

// A lesser operand counts only if it is of a higher category: bool, integer, float.
ScalarType combine(ScalarType greater, ScalarType lesser) {
  if (greater == ScalarType::Undefined) return lesser;
  if (c10::isFloatingType(greater)) return greater;
  return greater == ScalarType::Bool || c10::isFloatingType(lesser) ? promote(greater, lesser)
                                                                    : greater;
}

bool is_one_of(Name name, std::initializer_list<Name> names) { return contains(names, name); }

}  // namespace

ScalarType promoted_type(const Signature& signature) {
  ScalarType arrays = ScalarType::Undefined;
  ScalarType zero_dim = ScalarType::Undefined;
  ScalarType numbers = ScalarType::Undefined;
  for (int i = 0; i < length(signature.arguments); ++i) {
    const Argument& argument = signature.arguments[i];
    const trace::Operator::Parameter& parameter = signature.op->parameters[i];
    const ScalarType type = argument.layout.dtype;
    if (!argument.layout.defined() || parameter.is_out ||
        is_one_of(parameter.name, {"condition", "mask", "index", "indices"})) {
      continue;
    }
    if (argument.kind == Argument::Tensor || argument.kind == Argument::HostScalar) {
      ScalarType& group = argument.layout.rank() > 0 ? arrays : zero_dim;
      group = promote(group, type);
    } else if (argument.kind == Argument::Wrapped ||
               is_one_of(parameter.name, {"self", "other", "exponent", "min", "max"})) {
      numbers = promote(numbers, c10::isFloatingType(type) ? signature.default_dtype : type);
    }
  }
  return combine(arrays, combine(zero_dim, numbers));
}

Call::Call(ir::Graph& graph, Params& params, std::vector<Storage>& storages,
           const trace::Trace& trace, int node, bool is_off_host)
    : graph(graph),
      signature(*trace.nodes[node].signature),
      is_off_host(is_off_host),
      params(params),
      storages_(storages),
      slots_(trace.slots_of(node)),
      first_param_(trace.nodes[node].first_param) {
  const trace::Operator& op = *signature.op;
  for (int i = 0; i < length(signature.arguments); ++i) {
    const Argument& argument = signature.arguments[i];
    if (argument.kind == Argument::Tensor && (op.parameters[i].is_out || (op.in_place && i == 0))) {
      targets_.push_back({&argument.layout, slots_[argument.tensor], offset_of(argument)});
    }
  }
  size_t next = signature.tensors.size();
  for (const trace::Layout& layout : signature.results) {
    targets_.push_back({&layout, layout.defined() ? slots_[next++] : -1, {}});
  }
  if (const auto type = trace::ir_type(promoted_type(signature))) {
    common_ = *type;
  } else if (!targets_.empty() && result().defined()) {
    common_ = result_type();
  }
}

void Call::promote_to_float() {
  if (!is_float(common_)) common_ = *trace::ir_type(signature.default_dtype);
}

Value Call::read(const Argument& argument) {
  if (argument.kind == Argument::Tensor)
    return storage_of(argument).read(argument.layout, offset_of(argument));
  if (argument.kind == Argument::Int) return constant(graph, DType::I64, argument.ints[0]);
  LAZULI_ASSERT(argument.is_number());
  const Value word = param(graph, param_of(argument), argument.word_type());
  // Among integers it wraps, as in eager.
  if (argument.is_unsigned && is_float(common_)) return word.to(DType::F64) + 0x1p64;
  return word.to(*trace::ir_type(argument.layout.dtype));
}

Values Call::list(Name name) {
  Values values;
  for (const Argument& item : signature[name].items)
    values.push_back(item.present() ? read(item) : Value());
  return values;
}

Dims Call::ints(Name name, int count) const {
  const Dims& values = ints(name);
  return values.size() == 1 ? Dims(count, values[0]) : values;
}

int64_t Call::dim(Name name, int rank) const {
  return integer(name) < 0 ? integer(name) + std::max(rank, 1) : integer(name);
}

Dims Call::dims(Name name, int rank) const {
  Dims list = ints(name);
  if (list.empty() || rank == 0) return range(0, rank);
  for (int64_t& dim : list) dim += dim < 0 ? rank : 0;
  std::ranges::sort(list);
  return list;
}

double Call::fixed(Name name) {
  const Argument& argument = signature[name];
  return argument.value_of(params.fix(param_of(argument)));
}

std::optional<double> Call::steady(Name name) {
  const Argument& argument = signature[name];
  if (!argument.is_number() || params.varies(param_of(argument))) return std::nullopt;
  return fixed(name);
}

bool Call::is_one(Name name) {
  const Argument& argument = signature[name];
  if (!argument.present()) return true;
  return argument.word_type() == DType::I64 && params.peek(param_of(argument)) == 1 &&
         steady(name) == 1;
}

void Call::put(const Target& target, Value value) {
  const trace::Layout& layout = *target.layout;
  if (!value || !layout.defined() || layout.numel() == 0) return;
  value = value.to(*trace::ir_type(layout.dtype));
  if (value.numel() == 1) value = reshape(value, {});
  value = value.numel() == layout.numel() ? reshape(value, layout.sizes)
                                          : broadcast(value, layout.sizes);
  storages_[target.slot].write(layout, target.offset, value);
}

void Call::give(int i, Value value) {
  if (i < num_results()) put(targets_[i], value);
}

void Call::write(const Argument& argument, Value value) {
  put({&argument.layout, slots_[argument.tensor], offset_of(argument)}, value);
}

Value Call::positions(int64_t count, int64_t dim, int rank) {
  Dims shape(rank, 1);
  shape[dim] = count;
  return reshape(iota(graph, count), shape);
}

Lowering& Registry::insert(Names families, std::function<Values(Call&)> build) {
  const auto lowering = std::make_shared<Lowering>(Lowering{std::move(build)});
  for (const char* family : families) LAZULI_ASSERT(lowerings_.emplace(family, lowering).second);
  return *lowering;
}

Lowering* Registry::find(const std::string& family) {
  const auto found = lowerings_.find(family);
  return found == lowerings_.end() ? nullptr : found->second.get();
}

namespace {

// Each `add` has a registry of its own, which is never freed.
template <void (*add)(Registry&)>
Registry& filled_by() {
  static Registry* const registry = [] {
    auto* all = new Registry;
    add(*all);
    return all;
  }();
  return *registry;
}

void add_families(Registry& r) {
#define X(family) add_##family(r);
  LAZULI_FAMILIES(X)
#undef X
}

}  // namespace

Registry& Registry::instance() { return filled_by<add_families>(); }
Registry& Registry::off_host() { return filled_by<add_library_calls>(); }
Registry& Registry::cudnn() { return filled_by<add_cudnn>(); }

}  // namespace lazuli::lower
