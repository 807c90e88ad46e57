// Gives each step of a region its kernel.
#include "base/error.h"
#include "cpu/select/selector.h"

namespace lazuli::cpu {
namespace {

using loops::Access;
using loops::Nest;
using Side = plan::Region::Side;
using Step = plan::Region::Step;

class RegionSelector {
 public:
  RegionSelector(Selector& s, const loops::Region& region)
      : s(s), region_(region), row_axis_(length(region.batches)) {}

  void run() {
    p = {.batches = {region_.batches.begin(), region_.batches.end()},
         .independent = region_.independent,
         .dealing = region_.dealing,
         .rows = {region_.rows, ceil_div(region_.rows, region_.row_block), region_.row_block},
         .columns = region_.columns,
         .column_block = region_.column_block,
         .triangular = region_.triangular,
         .bound_moves = moves_of(region_.bounds),
         .zeroed_bytes = region_.zeroed_bytes,
         .staging_at = region_.scratch_bytes};
    for (const Access& bound : region_.bounds) p.bounds.push_back(s.place(bound));
    s.need_scratch(p.staging_at);
    for (const loops::Region::Step& step : region_.steps) {
      using When = loops::Region::Step;
      (step.when == When::First  ? p.first
       : step.when == When::Last ? p.last
                                 : p.each)
          .push_back(select_step(step));
    }
    s.launch().threads =
        static_cast<int32_t>(std::min<int64_t>(threads_for(cycles_, s.target), p.tasks()));
    s.launch().work = std::move(p);
  }

 private:
  // Scratch memory holds one block, so it stays where it is.
  [[nodiscard]] Words moves_of(std::span<const Access> accesses) const {
    Words moves;
    for (int axis = 0; axis < row_axis_ + 2; ++axis) {
      for (const Access& access : accesses) {
        const bool stays =
            access.variable == loops::kScratch || access.variable == loops::kAccumulator;
        moves.push_back(stays ? 0 : access.strides[axis] * access.element_bytes());
      }
    }
    return moves;
  }

  Step select_step(const loops::Region::Step& from) {
    Nest nest = from.nest;
    nest.accesses.append(from.factors);
    Step step{.moves = moves_of(nest.accesses),
              .on_diagonal = from.when == loops::Region::Step::OnDiagonal};
    if (!from.factors.empty()) count_product(nest, from.factors[0].dtype);
    for (int i = 0; i < length(nest.accesses); ++i) {
      if (nest.accesses[i].variable == loops::kScratch) step.in_scratch.push_back(i);
    }
    for (int axis = row_axis_ - 1; axis >= 0; --axis) nest.fix_axis(axis, 0);
    std::array sides{Side{Side::Rows, std::min(nest.extents[0], region_.row_block)},
                     Side{Side::Columns, std::min(nest.extents[1], region_.column_block)},
                     Side{Side::Fixed, nest.extents[2]}};
    Dims order;
    for (const loops::Role role : {loops::kRow, loops::kColumn, loops::kDepth}) {
      const int64_t axis =
          order.emplace_back(std::ranges::find(nest.roles, role) - nest.roles.begin());
      step.sides.push_back(nest.extents[axis] == 1 ? Side() : sides[axis]);
      nest.extents[axis] = sides[axis].size;
    }
    nest.reorder_axes(order);
    if (from.factors.empty()) {
      step.work = select_step_loop(std::move(nest));
    } else {
      step.work = select_step_product(std::move(nest), step.sides[1]);
    }
    return step;
  }

  plan::Loop select_step_loop(Nest nest) {
    nest.roles = {loops::kOuter, loops::kOuter, loops::kReduced};
    if (!std::ranges::count(nest.code, Instr::Reduce, &Instr::kind)) nest.fix_axis(2, 0);
    plan::Loop loop = select_loop(s, std::move(nest), 2, 1);
    s.need_scratch(p.staging_at + loop.scratch_bytes());
    return loop;
  }

  plan::Region::Multiply select_step_product(Nest nest, Side columns) {
    const Access b = nest.accesses.pop_back_val();
    const Access a = nest.accesses.pop_back_val();
    const int64_t bytes = size_of(a.dtype);
    const int64_t panel = s.target.panel(a.dtype);
    // Only the last block of rows can end inside a panel.
    const int64_t size = columns.kind == Side::Rows ? region_.rows : columns.size;
    nest.fix_axis(2, 0);
    plan::Region::Multiply multiply{
        .blocks =
            select_blocks(s, nest, {a.dtype, b.dtype}, Dims{std::min(size, panel), size % panel}),
        .a_step = a.strides[2] * bytes,
        .b_step = b.strides[2] * bytes,
        .lanes = s.target.lanes(a.dtype),
        .element_bytes = bytes};
    LAZULI_ASSERT(multiply.blocks.rows.size() == 1 && b.strides[1] == 1);
    for (int64_t row = 0; row < nest.extents[0]; ++row) {
      multiply.a_rows.push_back(row * a.strides[0] * bytes);
      multiply.row_table.push_back(row * multiply.blocks.rows[0].a[0]);
    }
    multiply.blocks.places.insert(multiply.blocks.places.end(), {s.place(a), s.place(b)});
    return multiply;
  }

  void count_product(const Nest& nest, DType dtype) {
    const auto rows = static_cast<double>(region_.rows);
    const auto columns = static_cast<double>(region_.columns);
    const double side = std::min(rows, columns);
    const double seen = region_.triangular ? side * (rows - (side - 1) / 2) / (rows * columns) : 1;
    const int64_t points = nest.points() / nest.extents[region_.dealing];
    const double terms = static_cast<double>(points) * seen;
    s.note().flops += 2 * terms;
    cycles_ += terms / s.target.lanes(dtype) / 2;
  }

  Selector& s;
  const loops::Region& region_;
  const int row_axis_;
  plan::Region p;
  double cycles_ = 0;
};

}  // namespace

void select_region(Selector& s, const loops::Region& region) { RegionSelector(s, region).run(); }

}  // namespace lazuli::cpu
