// Operators that make, fill or copy a whole tensor.
#include "lower/helpers.h"

namespace lazuli::lower {
namespace {

Value arange(Call& c) {
  const DType result = c.result_type();
  const DType type = !is_float(result) ? DType::I64 : is_half(result) ? DType::F32 : DType::F64;
  Value values = iota(c.graph, c.result().numel()).to(type);
  if (!c.is_one("step")) values = values * c.stored("step").to(type);
  return c.has("start") ? c.stored("start").to(type) + values : values;
}

// `x * count + whole`, rounded once without a fused multiply-add. Split at this bit, both parts of
// x have exact products with a count of up to a million, and the first sum is exact below 2^33.
Value fma_in_parts(Value x, Value count, Value whole) {
  constexpr double kSplit = 1 << 20;
  const Value high = trunc(x * kSplit) / kSplit;
  return (high * count + whole) + (x - high) * count;
}

// Each half is counted from its own end, so that both ends are exact.
Value linspace(Call& c) {
  const DType result = c.result_type();
  const DType type = is_float(result) ? widened(result) : DType::F64;
  const int64_t steps = c.result().numel();
  const Value start = c.stored("start").to(result).to(type);
  const Value end = c.stored("end").to(result).to(type);
  if (steps == 1) return start;
  // XLA may divide by way of a reciprocal, and round a product before it adds. An integer result
  // would turn that last bit into a whole unit.
  const bool compensates = c.is_off_host && !is_float(result);
  const auto advance = [&](Value x, Value count, Value from) {
    return compensates ? fma_in_parts(x, count, from) : fma(x, count, from);
  };
  const Value gaps = constant(c.graph, type, steps - 1);
  Value step = (end - start) / gaps;
  if (compensates) step = step + advance(-step, gaps, end - start) / gaps;
  const Value i = iota(c.graph, steps);
  return where(i < steps / 2, advance(step, i.to(type), start),
               advance(-step, ((steps - 1) - i).to(type), end));
}

Value copy_of(Call& c, Name name) {
  const Argument& source = c.signature[name];
  if (source.kind == Argument::Tensor)
    c.result_storage(0).inherit_sharding(c.result(), c.storage_of(source), source.layout);
  return c.stored(name);
}

}  // namespace

void add_creation(Registry& r) {
  r.add({"clone", "_to_copy", "lift_fresh_copy", "alias_copy"},
        [](Call& c) { return copy_of(c, "self"); });
  r.add({"copy"}, [](Call& c) { return copy_of(c, "src"); });
  r.add({"fill"}, [](Call& c) { return c.stored("value"); });
  r.add({"full", "full_like", "new_full"}, [](Call& c) { return c.stored("fill_value"); });
  r.add({"scalar_tensor"}, [](Call& c) { return c.stored("s"); });
  r.add({"zero", "zeros", "zeros_like", "new_zeros", "empty", "empty_like", "empty_strided",
         "empty_permuted", "new_empty", "new_empty_strided"},
        [](Call& c) { return constant(c.graph, c.result_type(), 0); });
  r.add({"ones", "ones_like", "new_ones"},
        [](Call& c) { return constant(c.graph, c.result_type(), 1); });
  r.add({"arange"}, arange);
  r.add({"linspace"}, linspace);
  r.add({"eye"}, [](Call& c) {
    const Dims& shape = c.result().sizes;
    return eq(c.positions(shape[0], 0, 2), c.positions(shape[1], 1, 2));
  });
}

}  // namespace lazuli::lower
