// Fits a short epilogue to the kernel that runs it on a tile's registers.
#include "cpu/select/selector.h"

namespace lazuli::cpu {

using loops::Access;

bool fits_in_registers(const loops::Nest& epilogue) {
  // The code stands once for each register of a tile, so a long one is slow to compile, and spills.
  constexpr int kMostOperations = 6;
  int operations = 0;
  for (const Instr& instr : epilogue.code) {
    if (instr.kind == Instr::Scalar && (is_math(instr.op) || instr.op == Op::Rem)) return false;
    if (instr.kind == Instr::Store && instr.op != ir::kReplace) return false;
    operations += instr.kind == Instr::Scalar || instr.kind == Instr::Store ? 1 : 0;
  }
  const auto is_plain = [](const Access& access) {
    return access.variable != loops::kCounter && !access.indirect &&
           (access.strides.back() == 1 || (access.strides.back() == 0 && !access.written));
  };
  return operations <= kMostOperations && epilogue.accesses.size() <= plan::kMaxRowTables + 1 &&
         std::ranges::all_of(epilogue.accesses, is_plain);
}

plan::Blocks select_blocks(Selector& s, const loops::Nest& epilogue, TileKernel tile,
                           DimsRef widths) {
  plan::Blocks blocks;
  BlockKernel kernel{tile, {epilogue.code.begin(), epilogue.code.end()}};
  const Words extents(epilogue.extents.begin(), epilogue.extents.end() - 1);
  for (const Access& access : epilogue.accesses) {
    const bool is_sums = access.variable == loops::kAccumulator;
    const bool along_columns = access.strides.back() != 0;
    blocks.places.push_back(s.place(access));
    blocks.column_steps.push_back(along_columns ? access.element_bytes() : 0);
    Words strides;
    for (int axis = 0; axis < length(extents); ++axis)
      strides.push_back(access.strides[axis] * access.element_bytes());
    int table = -1;
    // A single row may as well use the kernel that several do.
    if (!is_sums && (access.written || std::ranges::count(strides, 0) < length(strides))) {
      table = static_cast<int>(std::ranges::find(blocks.rows, strides, &plan::Axes::a) -
                               blocks.rows.begin());
      if (table == length(blocks.rows))
        blocks.rows.push_back({extents, strides, {}, product(extents)});
    }
    kernel.operands.push_back({is_sums, table, along_columns});
  }
  for (const Instr& instr : epilogue.code) {
    if (instr.kind == Instr::Literal)
      ir::store(&blocks.literals.emplace_back(0), instr.dtype, instr.word);
  }
  blocks.kernels.assign(s.target.panel_vectors(), -1);
  for (const int64_t columns : widths) {
    kernel.tile.vectors = static_cast<int>(ceil_div(columns, s.target.lanes(tile.dtype)));
    if (columns > 0) blocks.kernels[kernel.tile.vectors - 1] = s.result.kernels.request(kernel);
  }
  return blocks;
}

}  // namespace lazuli::cpu
