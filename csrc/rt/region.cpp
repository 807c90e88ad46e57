// Runs the steps of a region, block by block.
#include <alloca.h>

#include "rt/loop.h"

namespace lazuli::rt {
namespace {

using plan::Region;
using Step = Region::Step;

class Task {
 public:
  Task(const Region& region, const Frame& frame, char* scratch, int64_t* position)
      : region_(region),
        frame_(frame),
        scratch_(scratch),
        row_axis_(length(region.batches)),
        position_(position) {}

  void run(int64_t number) {
    const int64_t in_order = product(DimsRef(region_.batches).subspan(region_.independent));
    for (int64_t i = 0; i < in_order; ++i) {
      for (int64_t axis = row_axis_ - 1, rest = number * in_order + i; axis >= 0; --axis) {
        position_[axis] = rest % region_.batches[axis];
        rest /= region_.batches[axis];
      }
      for (int64_t block = position_[region_.dealing]; block < region_.rows.parts;
           block += region_.batches[region_.dealing]) {
        run_rows(region_.rows.part(block));
      }
    }
  }

 private:
  void run_rows(Range rows) {
    enter(0, rows);
    enter(1, {0, 1});
    std::memset(scratch_, 0, region_.zeroed_bytes);
    for (const Step& step : region_.first) run_step(step);
    const auto [first, end] = needed_columns(rows);
    const plan::Cut blocks{end - first, ceil_div(end - first, region_.column_block),
                           plan::kTileRows};
    for (int64_t block = 0; block < blocks.parts; ++block) {
      const Range columns = blocks.part(block);
      enter(1, {first + columns.begin, first + columns.end});
      for (const Step& step : region_.each) run_step(step);
    }
    for (const Step& step : region_.last) run_step(step);
  }

  // `side` is 0 for the rows, and 1 for the columns.
  void enter(int side, Range range) {
    position_[row_axis_ + side] = range.begin;
    sizes_[side] = range.end - range.begin;
  }

  [[nodiscard]] Range needed_columns(Range rows) const {
    const int64_t last = region_.triangular ? std::min(rows.end, region_.columns) : region_.columns;
    if (region_.bounds.empty()) return {0, last};
    Addresses bounds(region_.bounds, frame_);
    move(bounds, region_.bound_moves);
    Range needed{last, 0};
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const auto read = [&](int i) { return int64_t{*std::bit_cast<const int32_t*>(bounds[i])}; };
      needed = {std::min(needed.begin, read(0)), std::max(needed.end, read(1))};
      bounds.advance(&region_.bound_moves[2 * row_axis_], 1);
    }
    return {needed.begin, std::clamp(needed.end, needed.begin, last)};
  }

  void move(Addresses& addresses, const Words& moves) const {
    for (int axis = 0; axis < row_axis_ + 2; ++axis)
      addresses.advance(&moves[axis * addresses.size()], position_[axis]);
  }

  [[nodiscard]] int64_t size_of(Region::Side side) const {
    return side.kind == Region::Side::Fixed ? side.size : sizes_[side.kind - Region::Side::Rows];
  }

  void run_step(const Step& step) const {
    const int64_t skipped =
        step.on_diagonal ? std::max<int64_t>(position_[row_axis_] + 1 - position_[row_axis_ + 1], 0)
                         : 0;
    const int64_t rows = size_of(step.sides[0]);
    const int64_t columns = size_of(step.sides[1]);
    const int64_t depth = size_of(step.sides[2]);
    if (skipped >= rows) return;
    Addresses addresses(step.places(), frame_);
    move(addresses, step.moves);
    for (const int place : step.in_scratch) addresses[place] += as_number(scratch_);
    const auto* loop = std::get_if<plan::Loop>(&step.work);
    if (loop == nullptr) {
      multiply(std::get<Region::Multiply>(step.work), addresses, rows, columns, depth);
    } else if (step.sides[2].kind == Region::Side::Fixed) {
      run_loop(*loop, frame_, addresses, {skipped, rows}, {0, columns},
               scratch_ + region_.staging_at);
    } else {
      std::array<int64_t, Region::kMaxNumbers> numbers;
      std::ranges::copy(loop->numbers, numbers.begin());
      numbers[0] = depth;
      frame_.kernel<plan::LoopFunction>(loop->kernel)(addresses.data(), numbers.data(), rows,
                                                      columns);
    }
  }

  // Columns go by in whole vectors, for which scratch memory has room.
  void multiply(const Region::Multiply& product, Addresses& places, int64_t rows, int64_t columns,
                int64_t depth) const {
    const plan::Blocks& blocks = product.blocks;
    const int64_t panel = length(blocks.kernels) * product.lanes;
    const plan::Segment all{0, 0, depth};
    plan::TileArguments tile{.a = as_pointer(places[places.size() - 2]),
                             .row_offsets = product.a_rows.data(),
                             .rows = rows,
                             .a_step = product.a_step,
                             .b = as_pointer(places[places.size() - 1]),
                             .b_step = product.b_step,
                             .segments = &all,
                             .segments_end = &all + 1,
                             .prefetch = scratch_,
                             .panel_step = panel * product.element_bytes,
                             .places = places.data(),
                             .row_tables = product.row_table.data(),
                             .literals = blocks.literals.data()};
    for (columns = round_up(columns, product.lanes); columns > 0; columns -= tile.columns) {
      tile.columns = columns < panel ? columns : columns / panel * panel;
      frame_.kernel<plan::TileFunction>(
          blocks.kernels[std::min(columns, panel) / product.lanes - 1])(&tile);
      tile.b += tile.columns * product.element_bytes;
      for (int i = 0; i < length(blocks.column_steps); ++i)
        places[i] += tile.columns * blocks.column_steps[i];
    }
  }

  const Region& region_;
  const Frame& frame_;
  char* scratch_;
  const int row_axis_;
  int64_t* position_;  // Along the batch axes, the rows and the columns.
  std::array<int64_t, 2> sizes_{};
};

}  // namespace

void run_region(const Region& region, const Frame& frame, Team& team, int threads) {
  team.run(threads, region.tasks(), [&](int64_t task, int thread) {
    auto* position = static_cast<int64_t*>(alloca((region.batches.size() + 2) * sizeof(int64_t)));
    Task(region, frame, frame.workers[thread].scratch, position).run(task);
  });
}

}  // namespace lazuli::rt
