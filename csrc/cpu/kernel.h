#pragma once

#include <variant>
#include <vector>

#include "base/lru.h"
#include "ir/scalar.h"

// What machine code is generated from. No size appears here: sizes are arguments, so one kernel
// serves every layer and every shape of the same structure.
namespace lazuli::cpu {

using ir::DType;
using ir::Op;

// One step of a loop body. Operands are positions of earlier instructions.
struct Instr {
  enum Kind : uint8_t {
    Scalar,    // `op` of the operands
    Constant,  // `word`, compiled in
    Literal,   // `word`, passed as an argument
    Index,     // the position that `access` has reached, as a number
    Load,      // from `access`, moved by the optional operand
    Store,     // the first operand to `access`, moved by the optional second, combined by `op`
    Reduce,    // the operand combined by `op` over the reduced axes
    Scan,      // the same, so far
  };
  Kind kind = Scalar;
  Op op = ir::kReplace;
  DType dtype = DType::F32;
  int32_t access = -1;
  std::array<int32_t, 3> operands{-1, -1, -1};
  ir::Word word = 0;

  bool operator==(const Instr&) const = default;
};

// Loops over rows and columns, and inside them over any reduced axes.
struct LoopKernel {
  // `numbers` holds the reduced extents, each group's Any strides in bytes, then the literals.
  using Function = void (*)(const int64_t* addresses, const int64_t* numbers, int64_t rows,
                            int64_t columns);
  enum Stride : uint8_t { Zero, Unit, Any };
  // Accesses that move together.
  struct Group {
    int element_bytes;
    Small<Stride, 8> strides;
  };
  static constexpr int kRows = 0;
  static constexpr int kColumns = 1;

  std::vector<Instr> code;
  std::vector<Group> groups;
  Small<int, 8> group_of_access;
  int axes = 2;
  int vector_axis = kColumns;    // That, the last reduced axis, or -1.
  bool columns_outside = false;  // What all rows share then stays in registers.
};

// A run of the summed dimension over which both operands of a product move evenly. In bytes.
struct Segment {
  int64_t a, b, length;
};

// Every field is 8 bytes: generated code finds them by offset.
struct TileArguments {
  const char* a;
  const int64_t* row_offsets;
  int64_t rows;
  int64_t a_step;
  const char* b;
  int64_t b_step;  // Between rows of b; for a FewRows kernel, between columns.
  int64_t columns;
  const Segment* segments;
  const Segment* segments_end;
  char* c;  // Rows are one panel apart.
  int64_t accumulate;
  const char* prefetch;
  int64_t prefetch_step;
};

// One register tile of a product.
struct TileKernel {
  using Function = void (*)(const TileArguments*);
  // With this for `vectors`, vectors run along the summed dimension instead of along columns.
  static constexpr int kFewRows = 0;
  DType dtype;
  DType b_dtype;
  int vectors;
  bool paired = false;  // Each F32 element is two bf16, which are multiplied and summed.
};

// to[j][i] = from[i][j], with strides in bytes.
struct TransposeKernel {
  using Function = void (*)(const char* from, int64_t from_stride, char* to, int64_t to_stride,
                            int64_t rows, int64_t columns);
  int element_bytes;
};

using KernelSpec = std::variant<LoopKernel, TileKernel, TransposeKernel>;

// Equal exactly for specs that give the same code on one target.
void append_key(const KernelSpec& spec, Words& key);

}  // namespace lazuli::cpu
