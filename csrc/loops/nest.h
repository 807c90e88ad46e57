// A loop nest: axes, the memory that moves along them, and a body.
#pragma once

#include <llvm/ADT/STLFunctionalExtras.h>

#include "base/dims.h"
#include "loops/instr.h"

namespace lazuli::loops {

// Values of Access::variable that are not variables of the program.
constexpr int kCounter = -1;      // No memory: the position itself is the value.
constexpr int kParams = -2;       // The scalars given at each run.
constexpr int kAccumulator = -3;  // A GEMM's block of sums, as its epilogue sees it.
constexpr int kPanel = -4;        // Where a GEMM's right operand is packed.
constexpr int kScratch = -5;      // The memory of the Alloc around.

// What an axis is for. Only neighbours with equal roles are ever merged.
struct Role {
  enum Kind : uint8_t {
    Factor,   // of dimension `dim` of a lazy array
    Outer,    // its points are independent
    Reduced,  // its points run in order, on one thread
    // Of a GEMM, in the order of its loops. An epilogue has only rows and columns.
    Batch,
    Row,
    Depth,
    Column,
  };
  Kind kind = Outer;
  int16_t dim = 0;

  bool operator==(const Role&) const = default;
};
using Roles = Small<Role, 6>;

constexpr Role kOuter{Role::Outer};
constexpr Role kReduced{Role::Reduced};
constexpr Role kBatch{Role::Batch};
constexpr Role kRow{Role::Row};
constexpr Role kDepth{Role::Depth};
constexpr Role kColumn{Role::Column};
constexpr Role factor_of(int64_t dim) { return {Role::Factor, static_cast<int16_t>(dim)}; }

// A position that is linear in the loop counters. Everything is counted in elements.
struct Access {
  int variable = kCounter;
  DType dtype = DType::I64;
  bool written = false;
  bool indirect = false;  // Its instruction adds a computed offset.
  int64_t offset = 0;
  Dims strides;
  Small<std::pair<int64_t, int64_t>, 1> moves;  // A param or counter, and its stride.
  int64_t period = 0;  // If not 0, the offset and the moves wrap around, as in a ring buffer.

  bool operator==(const Access&) const = default;
  [[nodiscard]] bool is_memory() const { return variable != kCounter && variable != kParams; }
  // A counter moves by 1.
  [[nodiscard]] int64_t element_bytes() const { return variable == kCounter ? 1 : size_of(dtype); }
  // Whether both reach the same element at every point.
  [[nodiscard]] bool same_place(const Access& other) const {
    return dtype == other.dtype && !indirect && !other.indirect && offset == other.offset &&
           strides == other.strides && moves == other.moves;
  }
};

// Both the chosen axes and the others keep their order.
void move_to_front(Dims& axes, const auto& is_chosen) {
  auto* end_of_chosen = axes.begin();
  for (auto* axis = axes.begin(); axis != axes.end(); ++axis) {
    if (is_chosen(*axis)) std::rotate(end_of_chosen++, axis, axis + 1);
  }
}

// A loop body with its loops. Views never add code: they only change axes and strides.
struct Nest {
  Dims extents;
  Roles roles;
  Small<Access, 2> accesses;
  Small<Instr, 4> code;
  Small<int32_t> origins;  // The first few trace operators whose work it does, for reports.

  [[nodiscard]] int axes() const { return length(extents); }
  [[nodiscard]] int64_t points() const { return product(extents); }
  // The number of points at which an access is somewhere else.
  [[nodiscard]] int64_t reach(const Access& access) const;
  // The least and the greatest offset of an access, with one axis held at 0.
  [[nodiscard]] std::pair<int64_t, int64_t> bounds(const Access& access, int held = -1) const;
  [[nodiscard]] int64_t extent_of(Role role) const;
  [[nodiscard]] Roles roles_of(DimsRef axes) const;

  // The new axis has stride 0 in every access.
  void insert_axis(int position, int64_t extent, Role role);
  // Holds the axis at `index` for good.
  void fix_axis(int axis, int64_t index);
  // Lets the For at this depth go along an axis, `scale` steps for each of its own. Memory that
  // holds only one block stays where it is: scratch, and the variables that `stay`.
  void follow(int axis, int depth, int64_t scale = 1, llvm::function_ref<bool(int)> stay = {});
  void split_axis(int axis, int64_t inner_extent);
  void reverse_axis(int axis);
  void reorder_axes(DimsRef order);
  // Merges neighbours across which every access moves evenly.
  void coalesce();

  void add_origin(int32_t origin) {
    constexpr size_t kMaxOrigins = 12;
    if (origin < 0 || origins.size() == kMaxOrigins || contains(origins, origin)) return;
    origins.push_back(origin);
  }

  // These return an equal existing entry if there is one.
  int add(const Access& access);
  int add(const Instr& instr);
  int scalar(Op op, DType dtype, int a, int b = -1, int c = -1);
  int number(DType dtype, ir::Word word);
  int load(const Access& access, int moved_by = -1);
  void store(Access access, int value, int moved_by = -1, Op combine = ir::kReplace);

  // Adds the code of a nest with the same axes, and returns where its last instruction is. With
  // `forward`, a load of what this nest stores becomes the stored value.
  int append(const Nest& other, bool forward = false);
  // Drops what no store needs; without stores, what the last instruction does not need.
  void remove_dead_code();
};

// Splits axes of both nests until those in `a_axes` and `b_axes`, outermost first, pair up, and
// updates the lists. Returns false if no splitting makes them.
bool refine(Nest& a, Dims& a_axes, Nest& b, Dims& b_axes);

}  // namespace lazuli::loops
