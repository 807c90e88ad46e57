// What a package of format 2 stores of a plan, and under which tags. This file is the format: the
// structs are the compiler's to change, so long as each tag is still read with the same meaning. A
// new member takes a new tag, and a default that suits the files that lack it. What plan::split
// fills in is not stored, nor is how weights are packed.
#pragma once

#include "plan/plan.h"

namespace lazuli::plan {

static_assert(Place::Number == 0 && Place::Arena == 1 && Place::Input == 2 && Place::Output == 3 &&
              Place::Params == 4 && Place::Scratch == 5 && Place::Spare == 6 &&
              Place::Packed == 7 && Place::Own == 8);
static_assert(position_at(1) == -4 && extent_at(1) == -5 && parity_at(1) == -6);

// clang-format off
#define LAZULI_STORED(Type, ...) template <class Visitor> void describe(Visitor& v, Type& x) { __VA_ARGS__; }
#define F(tag, name) v.member(tag, x.name)
#define KIND(tag, Type, name) v.template kind<Type>(tag, x.name)

LAZULI_STORED(Place::Move, F(1, counter), F(2, bytes))
LAZULI_STORED(Place, F(1, base), F(2, index), F(3, offset), F(4, moves), F(5, period))
LAZULI_STORED(Span, F(1, begin), F(2, end), F(3, size))
LAZULI_STORED(Cut, F(1, size), F(2, parts), F(3, unit))
LAZULI_STORED(Nest::Staged, F(1, place), F(2, kernel), F(3, element_bytes), F(4, written))
LAZULI_STORED(Nest, F(1, kernel), F(2, extents), F(3, places), F(4, strides), F(5, numbers),
              F(6, rows_per_call), F(7, staged), F(8, streamed))
LAZULI_STORED(Loop, F(1, nest), F(2, rows.size), F(3, rows.unit), F(4, columns.size),
              F(5, columns.unit), F(6, window))
LAZULI_STORED(Axes, F(1, extents), F(2, a), F(3, b), F(4, count))
LAZULI_STORED(Depth::Chunk, F(1, end), F(2, length))
LAZULI_STORED(Depth, F(1, segments), F(2, chunks), F(3, a_step), F(4, b_step), F(5, resumes))
LAZULI_STORED(Packing, F(1, nest), F(2, batches), F(3, panels), F(4, lanes), F(5, row_bytes),
              F(6, panel_bytes), F(7, points))
LAZULI_STORED(Pack, F(1, packing), F(2, to))
LAZULI_STORED(Gemm::MicroKernels, F(1, by_vectors), F(2, lanes), F(3, along_depth), F(4, tile_rows),
              F(5, matrix_words), F(6, rows_at_once), F(7, panels_at_once))
LAZULI_STORED(Gemm::Repack, F(1, packing), F(2, depth), F(3, first_column))
LAZULI_STORED(Gemm::InRegisters, F(1, places), F(2, column_steps), F(3, rows), F(4, literals))
LAZULI_STORED(Gemm::Partial, F(1, sums), F(2, batch_bytes), F(3, prefetched), F(4, prefetched_bytes))
LAZULI_STORED(Gemm::Prefetch, F(1, a_is_dense), F(2, b_is_dense), F(3, next_chunk), F(4, row_bytes))
LAZULI_STORED(Gemm::Grain, F(1, widest_group), F(2, rows_in_cache), F(3, favors_rows))
LAZULI_STORED(Gemm, F(1, a), F(2, b), F(3, batches), F(4, rows), F(5, depth), F(6, columns),
              F(7, column_step), F(8, panel_columns), F(9, panel_bytes), F(10, panel_steps),
              F(11, kernels), F(12, repack), KIND(13, Nest, epilogue),
              KIND(14, Gemm::InRegisters, epilogue), F(15, sums_row_bytes), F(16, prefetch),
              F(17, window), F(18, partial), F(19, grain))
LAZULI_STORED(Copy, F(1, from), F(2, to), F(3, bytes))
LAZULI_STORED(Call, F(1, number), F(2, operands), F(3, results))
LAZULI_STORED(Check, F(1, failed))
LAZULI_STORED(Par, F(1, body))
LAZULI_STORED(For::Hull, F(1, begins), F(2, ends), F(3, count), F(4, begin_step), F(5, end_step))
LAZULI_STORED(For, F(1, turns.span), F(2, turns.block), F(3, turns.unit), F(4, turns.stride),
              F(5, turns.parallel), F(6, hull), F(7, body))
LAZULI_STORED(If, F(1, flags), F(2, bytes), F(3, body), F(4, otherwise))
LAZULI_STORED(Alloc, F(1, bytes), F(2, zeroed_bytes), F(3, body))
LAZULI_STORED(Node, F(1, launch), F(2, cycles), KIND(3, Loop, work), KIND(4, Gemm, work),
              KIND(5, Pack, work), KIND(6, Copy, work), KIND(7, Check, work), KIND(8, Seq, work),
              KIND(9, Par, work), KIND(10, For, work), KIND(11, If, work), KIND(12, Alloc, work),
              KIND(13, Call, work))
LAZULI_STORED(Plan, F(1, body), F(2, names), F(3, inputs), F(4, outputs), F(5, kernels),
              F(6, arena_bytes), F(7, spare_bytes))

#undef KIND
#undef F
#undef LAZULI_STORED
// clang-format on

}  // namespace lazuli::plan
