// A kernel knows only rows and columns. This file walks the axes outside those, and turns the
// operands that lie across the vectors.
#include "executor/frame.h"

namespace lazuli::executor {
namespace {

using plan::kSquare;
using plan::Nest;

const int64_t* strides_along(const Nest& nest, int axis) {
  return &nest.strides[axis * nest.places.size()];
}

int row_axis(const Nest& nest) { return length(nest.extents) - 2; }

// Calls `move(axis, steps)` for the position of a row along each axis.
void locate(const Nest& nest, int64_t row, const auto& move) {
  for (int axis = row_axis(nest); axis > 0 && row > 0; --axis) {
    move(axis, row % nest.extents[axis]);
    row /= nest.extents[axis];
  }
  move(0, row);
}

// Gathering a vector's lanes from far apart costs a load each. So such an operand is transposed in
// registers into a square of scratch memory, where the kernel finds it lying like the others; a
// result goes the other way afterwards. The kernel was made for the square's strides.
void run_staged(const Nest& nest, const Frame& frame, const Addresses& first, int64_t rows,
                int64_t columns, char* scratch) {
  const int64_t* column_strides = strides_along(nest, row_axis(nest) + 1);
  for (int64_t column = 0; column < columns; column += kSquare) {
    for (int64_t row = 0; row < rows; row += kSquare) {
      const int64_t height = std::min(kSquare, rows - row);
      const int64_t width = std::min(kSquare, columns - column);
      Addresses origin = first;
      origin.advance(strides_along(nest, row_axis(nest)), row);
      origin.advance(column_strides, column);
      Addresses block = origin;
      const auto transpose = [&](bool written) {
        for (int k = 0; k < length(nest.staged); ++k) {
          const Nest::Staged& staged = nest.staged[k];
          char* square = scratch + k * plan::kSquareBytes;
          block[staged.place] = as_number(square);
          if (staged.written != written) continue;
          char* array = as_pointer(origin[staged.place]);
          const int64_t stride = column_strides[staged.place];
          const auto kernel = frame.kernel<plan::TransposeFunction>(staged.kernel);
          if (written) {
            kernel(square, kSquare * staged.element_bytes, array, stride, height, width);
          } else {
            kernel(array, stride, square, kSquare * staged.element_bytes, width, height);
          }
        }
      };
      transpose(false);
      frame.kernel<plan::LoopFunction>(nest.kernel)(block.data(), nest.numbers.data(), height,
                                                    width);
      transpose(true);
    }
  }
}

}  // namespace

void run_nest(const Nest& nest, const Frame& frame, const Addresses& addresses, Range rows,
              Range columns, char* scratch, const int64_t* numbers) {
  if (numbers == nullptr) numbers = nest.numbers.data();
  const int axis = row_axis(nest);
  const int64_t width = columns.end - columns.begin;
  while (rows.begin < rows.end) {
    Addresses first = addresses;
    first.advance(strides_along(nest, axis + 1), columns.begin);
    locate(nest, rows.begin,
           [&](int along, int64_t steps) { first.advance(strides_along(nest, along), steps); });
    // One call covers rows only as far as they are evenly spaced: to the end of the row axis.
    const int64_t done = axis == 0 ? rows.begin : rows.begin % nest.extents[axis];
    const int64_t run =
        std::min({rows.end - rows.begin, nest.extents[axis] - done, nest.rows_per_call});
    if (nest.staged.empty()) {
      frame.kernel<plan::LoopFunction>(nest.kernel)(first.data(), numbers, run, width);
    } else {
      run_staged(nest, frame, first, run, width, scratch);
    }
    rows.begin += run;
  }
}

void Streams::find(const Nest& nest, const Addresses& addresses, int64_t row, Range columns) {
  const int axis = row_axis(nest);
  even_rows_ = nest.extents[axis] - row % nest.extents[axis] - 1;
  count_ = std::min(length(nest.streamed), length(streams_));
  for (int i = 0; i < count_; ++i) {
    const int place = nest.streamed[i];
    const int64_t element = strides_along(nest, axis + 1)[place];
    streams_[i] = {as_pointer(addresses[place] + columns.begin * element),
                   strides_along(nest, axis)[place], (columns.end - columns.begin) * element};
  }
  locate(nest, row, [&](int along, int64_t steps) {
    for (int i = 0; i < count_; ++i)
      streams_[i].next += steps * strides_along(nest, along)[nest.streamed[i]];
  });
}

void run_task(const plan::Loop& loop, Frame& frame, int64_t task) {
  const Addresses addresses(loop.nest, frame);
  if (loop.window.empty()) {
    const int64_t across = loop.columns.parts;
    const int64_t down = across == 1 ? task : task / across;
    run_nest(loop.nest, frame, addresses, loop.rows.part(down),
             loop.columns.part(task - down * across), frame.free);
    return;
  }
  int64_t* numbers = nullptr;
  // A nest that reduces stages nothing, so these have the free memory to themselves.
  if (loop.window[2].size > 0) {
    numbers = std::bit_cast<int64_t*>(frame.free);
    std::ranges::copy(loop.nest.numbers, numbers);
    numbers[0] = frame.resolve(loop.window[2]).size();
  }
  run_nest(loop.nest, frame, addresses, frame.resolve(loop.window[0]),
           frame.resolve(loop.window[1]), frame.free, numbers);
}

void pack(const plan::Packing& packing, const Frame& frame, int64_t batch, int64_t panel, char* to,
          char* scratch) {
  const Range columns = packing.columns_of(panel);
  // Lanes past the last column are computed and dropped; zeros keep them from being slow denormals.
  for (int64_t point = 0; point < packing.points && columns.size() % packing.lanes != 0; ++point)
    std::memset(to + point * packing.panels.parts * packing.panel_bytes, 0, packing.panel_bytes);
  Addresses addresses(packing.nest, frame);
  const int64_t from = packing.batches.offset(packing.batches.b, batch);
  // The nest counts columns from the first panel's, so its destination is moved back to match.
  for (int i = 0; i < addresses.size(); ++i) {
    const bool is_panel = packing.nest.places[i].base == plan::Place::Own;
    addresses[i] += is_panel ? as_number(to) - panel * packing.row_bytes : from;
  }
  run_nest(packing.nest, frame, addresses, {0, packing.nest.rows()}, columns, scratch);
}

}  // namespace lazuli::executor
