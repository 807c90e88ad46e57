// Fits a short epilogue to the micro-kernel that runs it on a tile's registers.
#include "cpu/select/selector.h"

namespace lazuli::cpu {

using loops::Access;

namespace {

// A single row may as well use the kernel that several do.
bool has_row_table(const Access& access) {
  const DimsRef rows = DimsRef(access.strides).first(access.strides.size() - 1);
  return access.variable != loops::kAccumulator &&
         (access.written || std::ranges::count(rows, 0) < length(rows));
}

}  // namespace

bool fits_in_registers(const loops::Nest& epilogue, ir::Coding coding) {
  // The code stands once for each register of a tile, so a long one is slow to compile, and spills.
  // Bytes are multiplied so fast that a longer one is worth it: a residual's, rounded for two
  // readers.
  const int most_operations = coding == ir::Coding::None ? 6 : 22;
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
  const auto sums = std::ranges::count(epilogue.accesses, loops::kAccumulator, &Access::variable);
  return operations <= most_operations && sums == 1 &&
         epilogue.accesses.size() <= plan::kMaxFusedPlaces &&
         std::ranges::count_if(epilogue.accesses, has_row_table) <= plan::kMaxRowTables &&
         std::ranges::all_of(epilogue.accesses, is_plain);
}

void fuse_epilogue(Selector& s, const loops::Nest& epilogue, MicroKernel tile, int64_t columns,
                   plan::Gemm& gemm) {
  auto& fused = gemm.epilogue.emplace<plan::Gemm::InRegisters>();
  FusedMicroKernel kernel{tile, {epilogue.code.begin(), epilogue.code.end()}};
  const Words extents(epilogue.extents.begin(), epilogue.extents.end() - 1);
  for (const Access& access : epilogue.accesses) {
    const bool is_sums = access.variable == loops::kAccumulator;
    const bool along_columns = access.strides.back() != 0;
    fused.places.push_back(s.place(access));
    fused.column_steps.push_back(along_columns ? access.element_bytes() : 0);
    Words strides;
    for (int axis = 0; axis < length(extents); ++axis)
      strides.push_back(access.strides[axis] * access.element_bytes());
    int table = -1;
    if (has_row_table(access)) {
      table = static_cast<int>(std::ranges::find(fused.rows, strides, &plan::Axes::a) -
                               fused.rows.begin());
      if (table == length(fused.rows))
        fused.rows.push_back({extents, strides, {}, product(extents)});
    }
    kernel.operands.push_back({is_sums, table, along_columns});
  }
  add_literals(epilogue, fused.literals);
  gemm.kernels.by_vectors.assign(s.target.panel_vectors(), -1);
  for (const int64_t width :
       {std::min(columns, gemm.panel_columns), columns % gemm.panel_columns}) {
    kernel.tile.vectors = static_cast<int>(ceil_div(width, gemm.kernels.lanes));
    // In a task, the columns have room for whole vectors.
    kernel.masks_last = gemm.window.empty() && width % gemm.kernels.lanes != 0;
    if (width > 0)
      gemm.kernels.by_vectors[kernel.tile.vectors - 1] = s.result.kernels.request(kernel);
  }
}

}  // namespace lazuli::cpu
