// All that a run does, as plain data. Offsets, strides and sizes are in bytes unless they are
// called extents or counts. `fields` lists a struct's members for serialize.h. Packages store them,
// so a new member goes last in that list, with a default that keeps the meaning of an older plan.
#pragma once

#include <optional>
#include <string>
#include <variant>

#include "base/numbers.h"
#include "plan/calls.h"

namespace lazuli::plan {

// The runtime keeps a loop's addresses on the stack. An unrolled window comes to about 400.
constexpr int kMaxPlaces = 1024;
// The side of the squares in which a loop transposes, and the scratch memory for each.
constexpr int64_t kBlock = 64;
constexpr int64_t kBlockBytes = kBlock * kBlock * 8;
// An epilogue on a tile's registers has at most this many operands and results.
constexpr int kMaxRowTables = 6;
// The runtime keeps merged products on the stack too.
constexpr int kMaxMerged = 4;
// The rows whose sums an epilogue finds in the first-level cache.
constexpr int64_t kEpilogueRows = 8 * kTileRows;

// An address, once the memory of a run is known.
struct Place {
  // A Number has no memory: it is a counter, or an offset from what the launch supplies.
  enum Base : uint8_t { Number, Arena, Input, Output, Params };
  // Adds a parameter of the run, or the number of the band, times `bytes`.
  struct Move {
    static constexpr int64_t kBand = -1;
    int64_t param, bytes;

    bool operator==(const Move&) const = default;
    auto fields() { return std::tie(param, bytes); }
  };
  Base base = Number;
  int32_t index = 0;  // Of the input or output.
  int64_t offset = 0;
  std::vector<Move> moves;

  bool operator==(const Place&) const = default;
  auto fields() { return std::tie(base, index, offset, moves); }
};

// A kernel that loops over rows, columns and reduced axes, with the loops around it.
struct Loop {
  // An operand that lies across the vectors, and passes through a transposed square in scratch.
  struct Staged {
    int32_t place, kernel, element_bytes;
    bool written;

    auto fields() { return std::tie(place, kernel, element_bytes, written); }
  };
  int32_t kernel = 0;
  Words extents;  // The last two are the kernel's rows and columns.
  std::vector<Place> places;
  Words strides;  // By axis, then by place.
  Words numbers;
  int64_t rows_per_call = INT64_MAX;
  std::vector<Staged> staged;
  std::vector<int32_t> streamed;  // Places too large for the cache, which an epilogue prefetches.

  [[nodiscard]] int64_t rows() const { return product(DimsRef(extents).first(extents.size() - 1)); }
  [[nodiscard]] int64_t columns() const { return extents.back(); }
  [[nodiscard]] int64_t scratch_bytes() const { return length(staged) * kBlockBytes; }
  auto fields() {
    return std::tie(kernel, extents, places, strides, numbers, rows_per_call, staged, streamed);
  }
};

// Cuts [0, size) into nearly equal parts, at multiples of `unit`.
struct Cut {
  struct Range {
    int64_t begin, end;
  };
  int64_t size = 1, parts = 1, unit = 1;

  [[nodiscard]] Range part(int64_t i) const {
    if (parts == 1) return {0, size};
    const int64_t units = ceil_div(size, unit);
    return {units * i / parts * unit, std::min(units * (i + 1) / parts * unit, size)};
  }
  auto fields() { return std::tie(size, parts, unit); }
};

// A loop, in one task for each part of its rows and of its columns.
struct Sweep {
  Loop loop;
  Cut rows, columns;

  auto fields() { return std::tie(loop, rows, columns); }
};

// Some axes of a product, counted through as one, with the strides of its operands.
struct Axes {
  Words extents, a, b;
  int64_t count = 1;

  [[nodiscard]] int64_t offset(const Words& strides, int64_t i) const {
    int64_t bytes = 0;
    for (int axis = length(extents) - 1; axis > 0; --axis) {
      bytes += i % extents[axis] * strides[axis];
      i /= extents[axis];
    }
    return bytes + i * strides[0];
  }
  auto fields() { return std::tie(extents, a, b, count); }
};

// The summed dimension in segments, grouped into chunks whose part of a panel stays in cache.
struct Depth {
  struct Chunk {
    int64_t end, length;  // In segments, and in steps.

    auto fields() { return std::tie(end, length); }
  };
  std::vector<Segment> segments;
  std::vector<Chunk> chunks;
  int64_t a_step = 0, b_step = 0;
  bool resumes = false;  // Each chunk goes on from the sums so far, and so all round as one would.

  auto fields() { return std::tie(segments, chunks, a_step, b_step, resumes); }
};

// How a product's right operand is copied into panels: a few vectors wide, and dense along the sum.
struct Packing {
  Loop loop;                   // Packs some columns of the first batch.
  std::vector<int32_t> panel;  // Those of its places that are offsets in the panel.
  Axes batches;
  Cut panels;  // Of the columns.
  int64_t lanes = 0;
  int64_t row_bytes = 0, panel_bytes = 0;
  // Whether the loop makes a panel of every batch at once, as Winograd's transform does.
  bool transforms = false;

  [[nodiscard]] int64_t bytes() const { return batches.count * panels.parts * panel_bytes; }
  auto fields() {
    return std::tie(loop, panel, batches, panels, lanes, row_bytes, panel_bytes, transforms);
  }
};

// An input that is packed once, and kept so for as long as it does not change.
struct Weight {
  Place place;
  Packing packing;
  Words recipe;             // Differs for packings of one address that give different bytes.
  int64_t uses = 0;         // In one run.
  int64_t spare_bytes = 0;  // What its products need if it has not been packed.

  int64_t source_begin = 0, source_end = 0;  // In the input, before the place moves.
  // Whether the packed form holds all of the input, and the plan reads that in no other way.
  bool replaces_input = false;

  auto fields() {
    return std::tie(place, packing, recipe, uses, spare_bytes, source_begin, source_end,
                    replaces_input);
  }
};

// Kernels that do all tiles of a block, and run the epilogue on their registers.
struct Blocks {
  std::vector<int32_t> kernels;  // By the vectors in a panel less one; -1 for a width not in use.
  std::vector<Place> places;
  Words column_steps;
  std::vector<Axes> rows;  // For each row table, with the strides in `a`.
  Words literals;

  auto fields() { return std::tie(kernels, places, column_steps, rows, literals); }
};

// Each task multiplies a block of rows by a group of panels, tile by tile, and runs the epilogue on
// the sums. The left operand is read where it lies, through one pointer for each row.
struct Product {
  // From the outside in: parts of the rows, batches, groups, and the blocks of a part. So a group
  // stays in cache while blocks go by, and a part while groups do.
  struct Tasks {
    int64_t parts = 1;
    Cut groups;  // Of the panels.
    int64_t blocks = 1;

    auto fields() { return std::tie(parts, groups, blocks); }
  };
  // For a Winograd filter that is transformed in scratch memory, a chunk of channels at a time. A
  // task then has a block of rows, and one panel of every batch.
  struct Chunked {
    Packing packing;  // Its batches are the chunks.
    Loop transform;   // Its places are offsets in scratch memory.
    int64_t channels = 0, blocks = 1;
    int64_t panel_at = 0, points_at = 0, point_bytes = 0, staging_at = 0;
    bool resumes = false;  // As in a Depth.

    auto fields() {
      return std::tie(packing, transform, channels, blocks, panel_at, points_at, point_bytes,
                      staging_at, resumes);
    }
  };
  Place a, b;
  Axes batches, rows;
  Cut panels;  // Of the columns.
  int64_t column_step = 0, lanes = 0;
  int64_t sums_row_bytes = 0;
  bool few_rows = false;       // Vectors run along the sum, and one call does all the rows.
  std::vector<int32_t> tiles;  // Kernels, by the vectors in a panel less one.
  int64_t fetched_bytes = 0;   // Of each of the next tile's rows of a.
  // Whether the rows of a, and the columns of b, follow each other without gaps. Tiles then fetch
  // those of the next task.
  bool a_is_dense = false, b_is_dense = false;

  // The right operand is read from the first of these that applies.
  int32_t weight = -1;  // In Plan::weights, if that has been packed.

  std::optional<Chunked> chunked;
  std::optional<Depth> in_place;   // Unless vectors would reach past the last column.
  std::optional<Packing> packing;  // By groups; if it transforms, all into the run's spare memory.

  Depth packed;
  Tasks tasks_if_packed, tasks;

  Loop epilogue;
  std::vector<int32_t> sums;             // Those of its places that are offsets in the sums.
  int64_t panel_at = 0, staging_at = 0;  // In scratch memory, which starts with the sums.

  // A tile in matrix registers is taller, has evenly spaced rows, and takes several words of the
  // depth at a step. Every segment is then a whole number of steps.
  int64_t tile_rows = kTileRows;
  int64_t matrix_words = 0;

  int64_t rows_at_once = 0;  // If not 0, one call of a tile kernel does about so many.
  int64_t panels_at_once = 1;
  std::optional<Blocks> blocks;  // In place of `tiles` and `epilogue`.

  [[nodiscard]] bool packs_first() const { return packing && packing->transforms && !chunked; }

  auto fields() {
    return std::tie(a, b, batches, rows, panels, column_step, lanes, sums_row_bytes, few_rows,
                    tiles, fetched_bytes, a_is_dense, b_is_dense, weight, in_place, packing,
                    chunked, packed, tasks_if_packed, tasks, epilogue, sums, panel_at, staging_at,
                    tile_rows, matrix_words, rows_at_once, panels_at_once, blocks);
  }
};

// Steps that a task runs on a block of rows, and on one block of columns after another. What passes
// between them stays in its scratch memory.
struct Region {
  static constexpr int kMaxNumbers = 32;  // Of a step that reduces.

  // One of a kernel's rows, columns and depth.
  struct Side {
    enum Kind : uint8_t { Fixed, Rows, Columns };
    Kind kind = Fixed;
    int64_t size = 1;  // For the others, that of the largest block.

    auto fields() { return std::tie(kind, size); }
  };
  // A product of evenly spaced rows. Its operands are the last two places, and one table serves all
  // other places that move with the rows.
  struct Multiply {
    Blocks blocks;
    Words a_rows, row_table;
    int64_t a_step = 0, b_step = 0, lanes = 0, element_bytes = 0;

    auto fields() {
      return std::tie(blocks, a_rows, row_table, a_step, b_step, lanes, element_bytes);
    }
  };
  struct Step {
    std::variant<Loop, Multiply> work;
    std::vector<Side> sides;
    Words moves;                      // By the batch axes, the rows and the columns; then by place.
    std::vector<int32_t> in_scratch;  // Those of its places that are offsets in scratch memory.
    bool on_diagonal = false;         // It leaves out the columns up to the block's first row.

    [[nodiscard]] const std::vector<Place>& places() const {
      const auto* loop = std::get_if<Loop>(&work);
      return loop != nullptr ? loop->places : std::get<Multiply>(work).blocks.places;
    }
    auto fields() { return std::tie(work, sides, moves, in_scratch, on_diagonal); }
  };
  Words batches;
  int32_t independent = 0;  // A task goes through the batch axes after these.
  int32_t dealing = 0;      // The blocks of rows are dealt out along this batch axis.
  Cut rows;
  int64_t columns = 0, column_block = 0;
  bool triangular = false;  // No row needs a column after its own number.
  // If given, where each row's first column and its end are, as 32-bit integers.
  std::vector<Place> bounds;
  Words bound_moves;
  std::vector<Step> first, each, last;
  int64_t zeroed_bytes = 0;  // At the start of scratch memory, for each block of rows.
  int64_t staging_at = 0;

  [[nodiscard]] int64_t tasks() const { return product(DimsRef(batches).first(independent)); }
  auto fields() {
    return std::tie(batches, independent, dealing, rows, columns, column_block, triangular, bounds,
                    bound_moves, first, each, last, zeroed_bytes, staging_at);
  }
};

struct Copy {
  Place from, to;
  Cut bytes;

  auto fields() { return std::tie(from, to, bytes); }
};

// Hands over to the caller of the run, and fails the run if that says so.
struct Call {
  int32_t number = 0;
  std::vector<Place> operands, results;  // A result that nothing uses is the Number 0.

  auto fields() { return std::tie(number, operands, results); }
};

// Fails the run if the byte is not 0.
struct Check {
  Place failed;

  auto fields() { return std::tie(failed); }
};

// A launch runs only if some of these bytes are set, or only if none is.
struct Guard {
  Place flags;
  int64_t bytes = 0;
  bool if_any = true;

  auto fields() { return std::tie(flags, bytes, if_any); }
};

struct Launch {
  std::string name;
  std::variant<Sweep, Product, Copy, Call, Check, Region> work;
  int32_t threads = 1;
  std::optional<Guard> guard;
  int32_t merged = 0;  // So many products after this one may run at the same time.

  auto fields() { return std::tie(name, work, threads, guard, merged); }
};

// Launches that run `count` times in turn, each time on another band of their arrays.
struct Bands {
  int32_t begin = 0, end = 0;
  int64_t count = 1;

  auto fields() { return std::tie(begin, end, count); }
};

struct Plan {
  std::vector<Launch> launches;
  std::vector<Weight> weights;
  int32_t inputs = 0, outputs = 0, kernels = 0;
  int64_t arena_bytes = 0;
  int64_t scratch_bytes = 0;  // For each thread.
  int64_t spare_bytes = 0;
  std::vector<Bands> bands;

  auto fields() {
    return std::tie(launches, weights, inputs, outputs, kernels, arena_bytes, scratch_bytes,
                    spare_bytes, bands);
  }
};

// A kernel's machine code and constants, which run at any address that starts a page.
struct Image {
  // The address of a function of the C library, which the loader writes at `offset`.
  struct Import {
    int64_t offset;
    std::string name;

    auto fields() { return std::tie(offset, name); }
  };
  std::string bytes;
  int64_t entry = 0;
  std::vector<Import> imports;

  auto fields() { return std::tie(bytes, entry, imports); }
};

// Throws InternalError at the first launch that breaks a rule.
void verify(const Plan& plan);

std::string to_text(const Plan& plan);

}  // namespace lazuli::plan
