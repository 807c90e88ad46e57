// What the drivers of products share.
#pragma once

#include "rt/loop.h"

namespace lazuli::rt {

inline Range columns_of(const plan::Cut& panels, int64_t panel) {
  return {panel * panels.unit, std::min(panels.size, (panel + 1) * panels.unit)};
}

// Writes the offset in a of each of these rows.
inline void find_rows(const plan::Axes& axes, Range rows, int64_t* offsets) {
  for (int64_t row = rows.begin; row < rows.end;) {
    const int64_t end = std::min(rows.end, row + axes.extents.back() - row % axes.extents.back());
    for (int64_t at = axes.offset(axes.a, row); row < end; ++row, at += axes.a.back())
      *offsets++ = at;
  }
}

// Where the call of a tile kernel that starts at `row` ends. A last tile of a row or two would be
// as slow as a full one, so those rows go with the ones before.
inline int64_t end_of_call(const plan::Product& product, int64_t row, int64_t rows) {
  const int64_t left = rows - row;
  if (product.rows_at_once == 0) return row + ceil_div(left, ceil_div(left, product.tile_rows));
  return left <= product.rows_at_once + 2 ? rows : row + product.rows_at_once;
}

// packing.cpp: one panel of one batch.
void pack(const plan::Packing& packing, const Frame& frame, int64_t batch, int64_t panel, char* to,
          char* scratch);

// `rows` count through all batches, and the sums of the first of them are at `sums`.
inline void run_epilogue(const plan::Product& product, const Frame& frame, Addresses addresses,
                         const char* sums, Range rows, Range columns, char* staging) {
  // The epilogue addresses the sums as if all were in memory, so their base is moved back to match.
  const int64_t* column_strides = &product.epilogue.strides.back() + 1 - addresses.size();
  for (const int place : product.sums) {
    addresses[place] = as_number(sums) - rows.begin * product.sums_row_bytes -
                       columns.begin * column_strides[place];
  }
  run_loop(product.epilogue, frame, addresses, rows, columns, staging);
}

// winograd.cpp
void run_chunked(const plan::Product& product, const Frame& frame, Team& team, int threads);

}  // namespace lazuli::rt
