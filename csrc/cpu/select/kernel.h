// What machine code is generated from. No size appears here: sizes are arguments, so one kernel
// serves every layer and every shape of the same structure. plan/calls.h says how each is called.
#pragma once

#include <unordered_map>
#include <variant>

#include "base/dims.h"
#include "ir/coding.h"
#include "loops/few_queries.h"
#include "loops/instr.h"
#include "loops/target.h"

namespace lazuli::cpu {

using ir::DType;
using ir::Op;
using loops::FewQueries;
using loops::Instr;
using loops::Target;

// Loops over rows and columns, and inside them over any reduced axes.
struct LoopKernel {
  enum Stride : uint8_t { Zero, Unit, Any };
  // Accesses that move together.
  struct Group {
    int element_bytes;
    Small<Stride, 8> strides;
    int step = 1;  // The elements in a Unit: 1, or a loops::is_short_step.
  };
  static constexpr int kRows = 0;
  static constexpr int kColumns = 1;

  std::vector<Instr> code;
  std::vector<Group> groups;
  Small<int, 8> group_of_access;
  int axes = 2;
  int vector_axis = kColumns;    // That, the last reduced axis, or -1.
  bool columns_outside = false;  // What all rows share then stays in registers.
  bool whole_vectors = false;    // The columns are a multiple of the lanes, and need no mask.
  // An access that picks short rows of a large table by an index, which no prefetcher can foresee.
  // The kernel asks for the row that it will need some steps on, along the axis before the last.
  int fetched_ahead = -1;
  // Stores that fill one another's gaps, as those of real and imaginary parts do. Each set has
  // their instructions in the order of memory, and is written as whole vectors by the last to run.
  std::vector<Small<int, 4>> interleaved;
};

// The micro-kernel of a GEMM, which works on register tiles.
struct MicroKernel {
  // With this for `vectors`, vectors run along the summed dimension instead of along columns.
  static constexpr int kFewRows = 0;
  DType dtype;
  DType b_dtype;
  int vectors;
  bool paired = false;         // Each F32 element is two bf16, and each I32 two 16-bit integers.
  bool fetches_ahead = false;  // For few rows, and a right operand that is in no cache.
  ir::Coding coding = ir::Coding::None;
  bool in_matrices = false;      // It uses the target's matrix registers.
  int block_words = 0;           // Of b, in a block of the coding; 0 if it has none.
  bool has_multipliers = false;  // A group is several blocks.
};

// All tiles of some rows and panels of a GEMM without groups, with an epilogue on their registers.
struct FusedMicroKernel {
  struct Operand {
    bool is_sums;
    int row_table;  // Or -1, if all rows share it.
    bool along_columns;
  };
  MicroKernel tile;
  std::vector<Instr> code;  // With none, it is the MicroKernel, which stores the sums.
  Small<Operand> operands;
  bool masks_last = false;  // The columns end inside the last vector.
};

struct TransposeKernel {
  int element_bytes;
};

// Of loops::FewQueries. It is called as a loop is, for one row. Its numbers are that struct's, and
// then each operand's step from column to column.
struct AttentionKernel {
  DType dtype;  // Of the keys and the values.
  int tile;
  bool has_slots, has_range, has_bias;
};

// Makes an ir::LeftGroup of each column. It is called as a loop is, for one row, with the floats
// and the words. Its numbers are a group's blocks and its largest multiplier.
struct EncodeKernel {
  ir::Coding coding;
  int block;
  bool bounds_sums;
};

using KernelSpec = std::variant<LoopKernel, MicroKernel, TransposeKernel, FusedMicroKernel,
                                AttentionKernel, EncodeKernel>;

// The distinct kernels of one plan.
class KernelTable {
 public:
  struct Entry {
    KernelSpec spec;
    Words key;  // Equal exactly for specs that give the same code on one target.
  };

  // Returns the kernel's number.
  int request(KernelSpec spec);
  [[nodiscard]] std::span<const Entry> entries() const { return entries_; }

 private:
  std::vector<Entry> entries_;
  std::unordered_map<Words, int, HashWords> numbers_;
  Words key_;
};

}  // namespace lazuli::cpu
