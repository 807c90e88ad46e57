// All that a run does, as one tree of plain data. Offsets, strides and sizes are in bytes unless
// they are called extents or counts. package/schema.h says what of it a package stores.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>

#include "base/numbers.h"
#include "plan/calls.h"

namespace lazuli::plan {

// The executor keeps a nest's addresses on the stack. An unrolled window comes to about 400.
constexpr int kMaxPlaces = 1024;
// An epilogue on a tile's registers has at most so many places, and so many that follow the rows.
constexpr int kMaxFusedPlaces = 12, kMaxRowTables = 6;
// The children of a Par are on the stack too. With so many, one more barrier costs little.
constexpr int kMaxPar = 16;
// The rows whose sums an epilogue finds in the first-level cache.
constexpr int64_t kEpilogueRows = 8 * kTileRows;
// A last tile of so few rows would be as slow as a full one, so they go with the call before.
constexpr int64_t kStrayRows = 2;

// The counters of the For that is inside `depth` others: where its current block starts, how long
// that is, and 0 and 1 in turn, for a double buffer. For a parallel one, the last is 1 if the
// thread comes straight from the block before, whose scratch memory it then finds. Numbers from 0
// up are the params of the run.
constexpr int kCountersOfAFor = 3;
constexpr int64_t position_at(int depth) { return ~(kCountersOfAFor * depth); }
constexpr int64_t extent_at(int depth) { return position_at(depth) - 1; }
constexpr int64_t parity_at(int depth) { return position_at(depth) - 2; }

// An address, once the memory of a run is known.
struct Place {
  enum Base : uint8_t {
    Number,  // It has no memory.
    Arena,
    Input,
    Output,
    Params,
    Scratch,  // What the Allocs around it have taken, the outermost first.
    Spare,    // Where operands are packed for this run alone.
    Packed,  // A weight's panels. If it has not been packed, it is at `offset` in the spare memory.
    Own,     // What its leaf supplies: the sums for an epilogue, or the panel for a packing.
  };
  struct Move {
    int64_t counter, bytes;

    bool operator==(const Move&) const = default;
  };
  Base base = Number;
  int32_t index = 0;  // Of the input, the output or the weight.
  int64_t offset = 0;
  std::vector<Move> moves;  // Each adds a param, or a counter of a For, times some bytes.
  int64_t period = 0;       // If not 0, the offset and the moves wrap around, as in a ring buffer.

  bool operator==(const Place&) const = default;
};

struct Range {
  int64_t begin = 0, end = 0;

  [[nodiscard]] int64_t size() const { return end - begin; }
};

// A range that follows the counters, as far as it lies in [0, size).
struct Span {
  Place begin, end;
  int64_t size = 0;

  static Span whole(int64_t size) { return {{}, {.offset = size}, size}; }
  // The current block of a For, and one of the same length that starts at 0.
  static Span block_at(int depth, int64_t size) {
    return {{.moves = {{position_at(depth), 1}}},
            {.moves = {{position_at(depth), 1}, {extent_at(depth), 1}}},
            size};
  }
  static Span length_at(int depth, int64_t size) {
    return {{}, {.moves = {{extent_at(depth), 1}}}, size};
  }
};

// The rows, the columns and the depth that a leaf inside a task covers. Empty for all of them.
using Window = std::vector<Span>;

// Cuts [0, size) into nearly equal parts, at multiples of `unit`.
struct Cut {
  int64_t size = 1, parts = 1, unit = 1;

  [[nodiscard]] Range part(int64_t i) const {
    if (parts == 1) return {0, size};
    if (parts == size) return {i, i + 1};
    const int64_t units = ceil_div(size, unit);
    return {units * i / parts * unit, std::min(units * (i + 1) / parts * unit, size)};
  }
};

// A kernel that loops over rows, columns and reduced axes, with the loops around it.
struct Nest {
  // An operand that lies across the vectors, and passes through a transposed square in scratch.
  struct Staged {
    int32_t place, kernel, element_bytes;
    bool written;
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
  [[nodiscard]] int64_t scratch_bytes() const { return length(staged) * kSquareBytes; }
};

// A nest, in one task for each part of its rows and of its columns.
struct Loop {
  Nest nest;
  Cut rows, columns;
  Window window;  // A depth of any size but 0 is the extent of the first reduced axis.
};

// Some axes of a GEMM, counted through as one, with the strides of its operands.
struct Axes {
  Words extents, a, b;
  int64_t count = 1;

  static Axes single(int64_t extent, int64_t a, int64_t b) { return {{extent}, {a}, {b}, extent}; }
  [[nodiscard]] int64_t offset(const Words& strides, int64_t i) const {
    int64_t bytes = 0;
    for (int axis = length(extents) - 1; axis > 0; --axis) {
      bytes += i % extents[axis] * strides[axis];
      i /= extents[axis];
    }
    return bytes + i * strides[0];
  }
};

// A GEMM's K dimension in segments, grouped into chunks whose part of a panel stays in cache.
struct Depth {
  struct Chunk {
    int64_t end, length;  // In segments, and in steps.
  };
  std::vector<Segment> segments;
  std::vector<Chunk> chunks;
  int64_t a_step = 0, b_step = 0;
  bool resumes = false;  // Each chunk goes on from the sums so far, and so all round as one would.

  static Depth single(int64_t steps, int64_t a_step, int64_t b_step) {
    return {{{0, 0, steps}}, {{1, steps}}, a_step, b_step};
  }
};

// How a GEMM's right operand is copied into panels: a few vectors wide, and dense along the sum.
struct Packing {
  Nest nest;  // Packs some columns of the first batch.
  Axes batches;
  Cut panels;  // Of the columns.
  int64_t lanes = 0;
  int64_t row_bytes = 0, panel_bytes = 0;
  int64_t points = 1;  // The batches that the nest makes of each: those of Winograd's transform.

  [[nodiscard]] Range columns_of(int64_t panel) const {
    return {panel * panels.unit, std::min(panels.size, (panel + 1) * panels.unit)};
  }
  [[nodiscard]] int64_t bytes() const {
    return points * batches.count * panels.parts * panel_bytes;
  }
};

// An input that is packed once, and kept so for as long as it does not change.
struct Weight {
  // The last two are its fp32 values as they lie, in half the bytes. They need no packing, and
  // exist only if they are exact.
  enum Form : uint8_t { Panels, Bf16, Fp16 };
  Place place;
  Packing packing;
  Words recipe;             // Differs for packings of one address that give different bytes.
  int64_t uses = 0;         // How often one run would otherwise pack it.
  int64_t spare_bytes = 0;  // What a run needs if it has not been packed.

  int64_t source_begin = 0, source_end = 0;  // In the input, before the place moves.
  // Whether the packed form holds all of the input, and the plan reads that in no other way.
  bool replaces_input = false;
  Form form = Panels;
};

// Packs every panel of an operand.
struct Pack {
  Packing packing;
  Place to;
};

// A blocked GEMM. Each task multiplies a block of rows by a group of panels with a micro-kernel,
// and runs the epilogue on the sums. The left operand is read where it lies, by a pointer for each
// row.
struct Gemm {
  struct MicroKernels {
    std::vector<int32_t> by_vectors;  // In a panel, less one; -1 for a width not in use.
    int64_t lanes = 0;
    bool along_depth = false;  // For few rows: there is one kernel, with vectors along the sum.
    // A tile in matrix registers is taller, has evenly spaced rows, and takes several words of the
    // depth at a step. Every segment is then a whole number of steps.
    int64_t tile_rows = kTileRows, matrix_words = 0;
    int64_t rows_at_once = 0;  // If not 0, one call does about so many.
    int64_t panels_at_once = 1;
  };
  // From this column on, a task first packs its panels into its scratch memory.
  struct Repack {
    Packing packing;
    Depth depth;
    int64_t first_column = 0;
  };
  // An epilogue that the micro-kernels run on their registers.
  struct InRegisters {
    std::vector<Place> places;
    Words column_steps;
    std::vector<Axes> rows;  // For each row table, with the strides in `a`.
    Words literals;
  };
  // For a depth that a For goes through, the sums wait here. The epilogue runs at its end.
  struct Partial {
    Place sums;
    int64_t batch_bytes = 0;
    Place prefetched;  // What a later task will miss.
    int64_t prefetched_bytes = 0;
  };
  struct Prefetch {
    // Whether the rows of a, and the panels of b, follow each other without gaps.
    bool a_is_dense = false, b_is_dense = false;
    bool next_chunk = false;  // Of a panel so deep that the next would not fit beside it.
    int64_t row_bytes = 0;    // Of each of the next tile's rows of a; if Partial, the next batch's.
  };
  // What the caches ask of a split into tasks.
  struct Grain {
    int64_t widest_group = 1, rows_in_cache = 0;
    bool favors_rows = false;
  };
  // From the outside in: parts of the rows, batches, groups, and the blocks of a part. So a group
  // stays in cache while blocks go by, and a part while groups do.
  struct Tasks {
    int64_t parts = 1;
    Cut groups;  // Of the columns.
    int64_t blocks = 1;
    enum Ahead : uint8_t { Nothing, NextBlock, NextGroup } prefetched = Nothing;
    int64_t panels_at = 0, staging_at = 0;  // In free scratch memory, which starts with the sums.
  };
  Place a, b;
  Axes batches, rows;
  Depth depth;
  int64_t columns = 0, column_step = 0;
  int64_t panel_columns = 0, panel_bytes = 0, panel_steps = 0;
  MicroKernels kernels;
  std::optional<Repack> repack;
  std::variant<Nest, InRegisters> epilogue;
  int64_t sums_row_bytes = 0;
  Prefetch prefetch;
  Window window;  // The depth is then one segment. Places move with it by themselves.
  std::optional<Partial> partial;
  Grain grain;
  Tasks tasks;
};

struct Copy {
  Place from, to;
  Cut bytes;
};

// Hands over to the caller of the run, and fails the run if that says so.
struct Call {
  int32_t number = 0;
  std::vector<Place> operands, results;  // A result that nothing uses is the Number 0.
};

// Fails the run if the byte is not 0.
struct Check {
  Place failed;
};

struct Node;
using Seq = std::vector<Node>;

// Children that do not depend on each other. Threads wait for one another once, after all of them.
struct Par {
  Seq body;
};

// The blocks that a For goes through: nearly equal ones, cut at multiples of `unit`.
struct Turns {
  Span span;
  int64_t block = 1, unit = 1;  // No block is longer than the first.
  int64_t stride = 1;           // It takes every so many blocks.
  // Each block is a task, and one thread runs all that is inside. The span is then a whole one.
  // A parallel For that is all of the body of another multiplies its tasks.
  bool parallel = false;
};

struct For {
  // Narrows the span to the least range that holds some others, whose ends are 32-bit integers.
  struct Hull {
    Place begins, ends, count;
    int64_t begin_step = 0, end_step = 0;
  };
  Turns turns;
  std::optional<Hull> hull;
  Seq body;
  int64_t parts = 1;  // If it is parallel.

  [[nodiscard]] const For* inner_parallel() const;
};

// The body runs if none of some flags is set; or, if their place is a weight's, if that is packed.
struct If {
  Place flags;
  int64_t bytes = 0;
  Seq body, otherwise;
};

// Takes some of the scratch memory of the thread that runs a task.
struct Alloc {
  int64_t bytes = 0, zeroed_bytes = 0;
  Seq body;
};

// A launch is a leaf, or a parallel For, that is inside no task.
struct Node {
  std::variant<Loop, Gemm, Pack, Copy, Call, Check, Seq, Par, For, If, Alloc> work;
  int32_t launch = -1;  // In Plan::names. Ways to do one statement share theirs.
  int64_t cycles = 0;   // Of a launch. If 0, it keeps the threads and the cuts that it has.
  // From here on, split.h fills it in. Above a launch, `threads` is the most of any inside.
  int32_t threads = 1;
  int64_t tasks = 1;
  bool calls = false;  // It is or holds a Call.
};

inline const For* For::inner_parallel() const {
  const For* inner = body.size() == 1 ? std::get_if<For>(&body[0].work) : nullptr;
  return inner != nullptr && inner->turns.parallel ? inner : nullptr;
}

// Calls `visit` with each list of a node's children.
void for_each_body(auto& node, const auto& visit) {
  const auto bodies = [&](auto& work) {
    if constexpr (requires { work.begin(); }) visit(work);
    if constexpr (requires { work.body; }) visit(work.body);
    if constexpr (requires { work.otherwise; }) visit(work.otherwise);
  };
  std::visit(bodies, node.work);
}

// Parents come before their children.
void for_each_node(auto& nodes, const auto& visit) {
  for (auto& node : nodes) {
    visit(node);
    for_each_body(node, [&](auto& body) { for_each_node(body, visit); });
  }
}

// Braces would copy the nodes.
Seq seq_of(auto&&... nodes) {
  Seq all;
  all.reserve(sizeof...(nodes));
  (all.push_back(Node{std::forward<decltype(nodes)>(nodes)}), ...);
  return all;
}

struct Plan {
  Seq body;
  std::vector<std::string> names;  // Of the launches.
  std::vector<Weight> weights;
  int32_t inputs = 0, outputs = 0, kernels = 0;
  int64_t arena_bytes = 0, spare_bytes = 0;
  // split.h fills these in.
  int32_t threads = 1, depth = 0;  // The most of any launch, and the most Fors inside one another.
  int64_t scratch_bytes = 0;       // For each thread.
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

// Throws InternalError at the first node that breaks a rule.
void verify(const Plan& plan);

// A Number, with "i0" and "n0" for the position and the extent of the outermost For.
std::string moves_text(const Place& place);
std::string to_text(const Turns& turns, int depth);
std::string to_text(const Plan& plan);

}  // namespace lazuli::plan
