// Transposes a block of memory, a square of vectors at a time.
#include "cpu/codegen/emitter.h"

namespace lazuli::cpu {
namespace {

using llvm::Value;
using Values = Emitter::Values;

// Each round swaps the off-diagonal quarters of blocks twice as large as the last.
void transpose_in_registers(Emitter& e, Values& rows) {
  const int lanes = length(rows);
  for (int half = 1; half < lanes; half *= 2) {
    Small<int, 16> upper;
    Small<int, 16> lower;
    for (int j = 0; j < lanes; ++j) {
      upper.push_back((j & half) == 0 ? j : lanes + j - half);
      lower.push_back(upper.back() + half);
    }
    for (int i = 0; i < lanes; ++i) {
      if ((i & half) != 0) continue;
      Value* first = rows[i];
      rows[i] = e.CreateShuffleVector(first, rows[i + half], upper);
      rows[i + half] = e.CreateShuffleVector(first, rows[i + half], lower);
    }
  }
}

}  // namespace

void emit_kernel(llvm::Module& module, const Target& target, const TransposeKernel& kernel) {
  Emitter e(module, target, "pipiii");
  const DType dtype = ir::integer_of_size(kernel.element_bytes);
  const int lanes = std::min(target.lanes(), target.lanes(dtype));
  Value* rows = e.argument(4);
  Value* columns = e.argument(5);
  // Packing a weight goes on with the lines after these, which come from main memory.
  Value* next_block = e.CreateMul(rows, e.argument(1));

  // Lines past an edge repeat the last one: read again, or written first and then overwritten.
  const auto line = [&](int array, Value* first, int k, Value* count, Value* along) {
    Value* i = e.smaller(e.CreateAdd(first, e.integer(k)), e.CreateSub(count, e.integer(1)));
    return e.CreateGEP(e.type_of(dtype),
                       e.at(e.argument(array), e.CreateMul(i, e.argument(array + 1))), along);
  };
  // LLVM would write a branch for each masked lane, and take a fifth of a second over them.
  const bool lacks_masks = kernel.element_bytes < 4 && !target.cheap_masks;
  const auto by_elements = [&](Value* top, Value* left) {
    const auto end = [&](Value* first, Value* count) {
      return e.smaller(e.CreateAdd(first, e.integer(lanes)), count);
    };
    return e.loop(top, end(top, rows), 1, {}, [&](Value* i, const Values&) {
      return e.loop(left, end(left, columns), 1, {}, [&](Value* j, const Values&) {
        e.store(dtype, e.load(dtype, 1, line(0, i, 0, rows, j)), line(2, j, 0, columns, i));
        return Values();
      });
    });
  };
  e.vector_loop(e.integer(0), rows, lanes, {}, [&](Value* i, Value* row_mask, const Values&) {
    return e.vector_loop(e.integer(0), columns, lanes, {},
                         [&](Value* j, Value* mask, const Values&) {
                           if (lacks_masks && (mask != nullptr || row_mask != nullptr))
                             return by_elements(i, j);
                           Values block;
                           for (int k = 0; k < lanes; ++k) {
                             Value* address = line(0, i, k, rows, j);
                             block.push_back(e.load(dtype, lanes, address, mask));
                             e.prefetch(e.at(address, next_block));
                           }
                           transpose_in_registers(e, block);
                           for (int k = lanes - 1; k >= 0; --k) {
                             e.store(dtype, block[k], line(2, j, k, columns, i), row_mask);
                           }
                           return Values();
                         });
  });
  e.CreateRetVoid();
}

}  // namespace lazuli::cpu
