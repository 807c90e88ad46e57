// How generated kernels are called. No kernel contains a size: each is an argument.
#pragma once

#include <cstdint>
#include <tuple>

namespace lazuli::plan {

// Packages hold kernels. Any change here but a new last argument needs a new number.
constexpr uint32_t kCallingConvention = 1;

// `numbers` holds the reduced extents, the strides that are not compiled in, then the literals.
using LoopFunction = void (*)(const int64_t* addresses, const int64_t* numbers, int64_t rows,
                              int64_t columns);

// to[j][i] = from[i][j], with strides in bytes.
using TransposeFunction = void (*)(const char* from, int64_t from_stride, char* to,
                                   int64_t to_stride, int64_t rows, int64_t columns);

// A run of the summed dimension over which both operands of a GEMM move evenly. In bytes.
struct Segment {
  int64_t a, b, length;

  auto fields() { return std::tie(a, b, length); }
};

constexpr int64_t kLine = 64;
// The side of the squares in which a nest transposes, and the scratch memory for each.
constexpr int64_t kSquare = 64;
constexpr int64_t kSquareBytes = kSquare * kSquare * 8;
// The most rows in a tile of vector registers.
constexpr int64_t kTileRows = 6;
// The most rows of a GEMM whose sums are kept while the chunks of a panel go by.
constexpr int64_t kMaxBlockRows = 96 * kTileRows;

// What a micro-kernel takes. Every field is 8 bytes: generated code finds them by offset.
struct TileArguments {
  const char* a;
  const int64_t* row_offsets;
  int64_t rows;
  int64_t a_step;
  const char* b;
  int64_t b_step;  // Between rows of b; for a kernel of few rows, between columns.
  int64_t columns;
  const Segment* segments;
  const Segment* segments_end;
  char* c;  // Rows are one panel apart, unless the kernel reads `sums_step`.
  int64_t
      accumulate;  // If above 0, the sums are added to those in c. If below, they start as those.
  const char* prefetch;
  int64_t prefetch_step;
  int64_t row_step;  // Between rows of a. This and the next are only for matrix registers.
  int64_t matrix_words;
  int64_t sums_step;  // This and the next are for kernels of floats, which take several panels.
  int64_t panel_step;
  // The rest is for an epilogue in registers, in place of `c`.
  const int64_t* places;      // Of the epilogue, at the block's first column.
  const int64_t* row_tables;  // What a place moves by for each row. Each is kMaxBlockRows long.
  const int64_t* literals;
};
using TileFunction = void (*)(const TileArguments*);

}  // namespace lazuli::plan
