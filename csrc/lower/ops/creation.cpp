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

// Each half is counted from its own end, so that both ends are exact.
Value linspace(Call& c) {
  const DType result = c.result_type();
  const DType type = is_float(result) ? widened(result) : DType::F64;
  const int64_t steps = c.result().numel();
  const Value start = c.stored("start").to(result).to(type);
  const Value end = c.stored("end").to(result).to(type);
  if (steps == 1) return start;
  const Value step = (end - start) / (steps - 1);
  const Value i = iota(c.graph, steps);
  return where(i < steps / 2, fma(step, i.to(type), start),
               fma(-step, ((steps - 1) - i).to(type), end));
}

}  // namespace

void add_creation(Registry& r) {
  r.add({"clone", "_to_copy", "lift_fresh_copy", "alias_copy"},
        [](Call& c) { return c.stored("self"); });
  r.add({"copy"}, [](Call& c) { return c.stored("src"); });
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
