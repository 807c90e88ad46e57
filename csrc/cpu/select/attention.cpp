// Fits attention for few queries to its kernel.
#include "cpu/select/selector.h"

namespace lazuli::cpu {

plan::Node select_attention(Selector& s, const loops::Statement& statement) {
  const FewQueries& work = *statement.attention;
  const loops::Nest& nest = statement.nest;
  const auto has = [&](FewQueries::Operand operand) { return nest.accesses[operand].is_memory(); };
  const DType dtype = nest.accesses[FewQueries::Key].dtype;
  plan::Nest calls{
      .kernel = s.result.kernels.request(AttentionKernel{
          dtype, work.tile, has(FewQueries::Slots), has(FewQueries::First), has(FewQueries::Bias)}),
      .extents = {nest.extents.begin(), nest.extents.end()},
      .numbers = {work.keys, work.stored, work.width, work.value_width, work.key_step,
                  work.value_step, work.parts},
      .rows_per_call = 1};
  for (const loops::Access& access : nest.accesses) {
    calls.places.push_back(s.place(access));
    calls.numbers.push_back(access.strides.back() * access.element_bytes());
  }
  for (int axis = 0; axis < nest.axes(); ++axis) {
    for (const loops::Access& access : nest.accesses)
      calls.strides.push_back(access.strides[axis] * access.element_bytes());
  }
  plan::Loop loop = as_loop(std::move(calls));
  loop.columns.unit = work.tile;
  // These are bounds: a query's range is known only when it runs.
  const double elements = static_cast<double>(work.keys * (work.width + work.value_width)) /
                          static_cast<double>(work.parts);
  const double terms = elements * static_cast<double>(nest.points());
  s.note().flops = 2 * terms;
  s.note().bytes = elements * static_cast<double>(loop.rows.size * size_of(dtype));
  return s.launch(std::move(loop), terms / s.target.lanes());
}

}  // namespace lazuli::cpu
