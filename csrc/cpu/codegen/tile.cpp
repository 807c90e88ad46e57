// Picks the emitter of a tile kernel, and is that for a product of few rows.
#include "cpu/codegen/tile.h"

namespace lazuli::cpu {
namespace {

class FewRowsTile : TileEmitter {
 public:
  FewRowsTile(llvm::Module& module, const Target& target, const MicroKernel& kernel)
      : TileEmitter(module, target, kernel) {}

  void run() {
    for_rows(e.target.few_rows(), [&](Value* first, int rows) { along_depth(first, rows); });
    e.CreateRetVoid();
  }

 private:
  // Inner products with four neighbouring columns at a time. Those are streams too short for the
  // processor's prefetcher, so each step asks for as many bytes as it reads, in the order of
  // memory.
  void along_depth(Value* first, int rows) {
    constexpr int kStreams = 4;
    const Values a = row_addresses(first, rows);
    Value* c = e.at(LAZULI_TILE_POINTER(c), e.CreateMul(first, e.integer(row_bytes_)));
    Value* last = e.CreateSub(LAZULI_TILE_NUMBER(columns), e.integer(1));
    const int64_t step_bytes = int64_t{kStreams} * lanes_ * size_of(kernel_.b_dtype);
    const auto element = [&](DType dtype, Value* address, Value* i) {
      return e.CreateGEP(e.type_of(dtype), address, i);
    };
    e.loop(
        e.integer(0), LAZULI_TILE_NUMBER(columns), kStreams, {}, [&](Value* column, const Values&) {
          Values columns;
          Values b;
          for (int j = 0; j < kStreams; ++j) {
            columns.push_back(e.smaller(e.CreateAdd(column, e.integer(j)), last));
            b.push_back(e.at(LAZULI_TILE_POINTER(b),
                             e.CreateMul(columns.back(), LAZULI_TILE_NUMBER(b_step))));
          }
          Values sums = zeros(rows * kStreams);
          sums.push_back(e.at(b[0], kStreamedAhead));
          sums = over_segments(sums, [&](Value* a_offset, Value* b_offset, Value* depth,
                                         const Values& so_far) {
            return e.vector_loop(
                e.integer(0), depth, lanes_, so_far, [&](Value* k, Value* mask, Values state) {
                  Values left;
                  for (Value* row : a) {
                    Value* address = element(kernel_.dtype, e.at(row, a_offset), k);
                    left.push_back(e.load(kernel_.dtype, lanes_, address, mask));
                  }
                  for (int j = 0; j < kStreams; ++j) {
                    Value* right = load_b(element(kernel_.b_dtype, e.at(b[j], b_offset), k), mask);
                    for (int i = 0; i < rows; ++i) {
                      state[i * kStreams + j] = fma(left[i], right, state[i * kStreams + j]);
                    }
                  }
                  if (!kernel_.fetches_ahead) return state;
                  for (int64_t at = 0; at < step_bytes; at += plan::kLine)
                    e.prefetch(e.at(state.back(), at));
                  state.back() = e.at(state.back(), step_bytes);
                  return state;
                });
          });
          sums.pop_back();
          for (int k = 0; k < length(sums); ++k) {
            Value* row = e.at(c, k / kStreams * row_bytes_);
            e.store(kernel_.dtype, emit_across_lanes(e, Op::Add, kernel_.dtype, sums[k]),
                    element(kernel_.dtype, row, columns[k % kStreams]));
          }
          return Values();
        });
  }
};

}  // namespace

void emit_kernel(llvm::Module& module, const Target& target, const MicroKernel& kernel) {
  if (kernel.in_matrices) return emit_matrix_tile(module, target, kernel);
  if (has_groups(kernel.coding)) return emit_group_tile(module, target, kernel);
  if (kernel.vectors != MicroKernel::kFewRows)
    return emit_kernel(module, target, FusedMicroKernel{kernel});
  FewRowsTile(module, target, kernel).run();
}

void emit_kernel(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel) {
  (kernel.tile.coding == ir::Coding::None ? emit_float_tile : emit_byte_tile)(module, target,
                                                                              kernel);
}

}  // namespace lazuli::cpu
