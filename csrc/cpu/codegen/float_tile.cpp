// The steps of a tile of floats, or of pairs of 16-bit numbers.
#include "cpu/codegen/panel_tile.h"

namespace lazuli::cpu {
namespace {

class FloatTile final : PanelTile {
 public:
  FloatTile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel)
      : PanelTile(module, target, kernel) {}

  void run() {
    cover_by_tall_tiles();
    e.CreateRetVoid();
  }

 private:
  // One step: a column of a, by a row of b.
  void add_outer_product(const Values& a, Progress& at) {
    const int vectors = kernel_.vectors;
    Values row;
    for (int64_t j = 0; j < vectors; ++j)
      row.push_back(load_b(e.at(at.b, j * lanes_ * size_of(kernel_.b_dtype)), nullptr));
    for (int i = 0; i < length(a); ++i) {
      Value* element = e.splat(e.load(kernel_.dtype, 1, e.at(a[i], at.a_offset)), lanes_);
      for (int j = 0; j < vectors; ++j)
        at.sums[i * vectors + j] = fma(element, row[j], at.sums[i * vectors + j]);
    }
  }

  Progress add_segment(const Values& a, Progress first, Value* depth) override {
    // With 16 registers a step is so short that its own counting would fill the front end.
    const int64_t unrolled = e.target.registers < 32 && length(a) == kTall ? 4 : 1;
    Value* a_step = LAZULI_TILE_NUMBER(a_step);
    Value* b_step = LAZULI_TILE_NUMBER(b_step);
    const auto some_steps = [&](const Progress& from, Value* count, int64_t at_once) {
      Value* ahead = e.CreateMul(LAZULI_TILE_NUMBER(prefetch_step), e.integer(at_once));
      return steps(from, count, at_once, [&](Progress& at) {
        for (int64_t k = 0; k < at_once; ++k) {
          add_outer_product(a, at);
          at.a_offset = e.CreateAdd(at.a_offset, a_step);
          at.b = e.at(at.b, b_step);
        }
        e.prefetch(at.fetched);
        at.fetched = e.at(at.fetched, ahead);
      });
    };
    if (unrolled == 1) return some_steps(first, depth, 1);
    const auto steps_if_any = [&](const Progress& from, Value* count, int64_t at_once) {
      return Progress::of(e.branch(
          e.CreateIsNotNull(count), [&] { return some_steps(from, count, at_once).values(); },
          [&] { return from.values(); }));
    };
    // One prefetch has to cover what all the steps would fetch.
    Value* whole = e.CreateSelect(
        e.CreateICmpSLE(LAZULI_TILE_NUMBER(prefetch_step), e.integer(plan::kLine / unrolled)),
        e.CreateAnd(depth, e.integer(-unrolled)), e.integer(0));
    return steps_if_any(steps_if_any(first, whole, unrolled), e.CreateSub(depth, whole), 1);
  }
};

}  // namespace

void emit_float_tile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel) {
  FloatTile(module, target, kernel).run();
}

}  // namespace lazuli::cpu
