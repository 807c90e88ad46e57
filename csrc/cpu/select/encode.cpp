// Fits the rounding of a product's left operand to its kernel.
#include "cpu/select/selector.h"

namespace lazuli::cpu {

plan::Node select_encode(Selector& s, const loops::Statement& statement) {
  const loops::Nest& nest = statement.nest;
  const ir::LeftGroup group{statement.coding, nest.accesses[0].strides[0]};
  plan::Nest calls{.kernel = s.result.kernels.request(EncodeKernel{
                       group.coding, static_cast<int>(group.block()), group.bounds_sums()}),
                   .extents = {1, nest.extents[0]},
                   .strides = {0, 0},
                   .numbers = {group.blocks(), group.largest_multiplier()}};
  for (const loops::Access& access : nest.accesses) {
    calls.places.push_back(s.place(access));
    calls.strides.push_back(access.strides[0] * access.element_bytes());
  }
  s.note().bytes = static_cast<double>(nest.points() * (calls.strides[2] + calls.strides[3]));
  // About a cycle for each element.
  return s.launch(as_loop(std::move(calls)), static_cast<double>(nest.points() * group.size));
}

}  // namespace lazuli::cpu
