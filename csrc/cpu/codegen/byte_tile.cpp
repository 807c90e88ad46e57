// The steps of a tile of bytes, whose sums are exact 32-bit integers.
#include "cpu/codegen/panel_tile.h"

namespace lazuli::cpu {
namespace {

class ByteTile final : PanelTile {
 public:
  ByteTile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel)
      : PanelTile(module, target, kernel), products_(e, kernel.tile) {}

  void run() {
    const auto many_rows = [&] {
      // Halves keep their wide sums in registers too.
      const bool is_tall = products_.is_lean() && !products_.has_halves();
      is_tall ? cover_by_tall_tiles() : cover_by_tiles(kTall / 2);
      return Values();
    };
    const auto few_rows = [&] {
      e.for_count(LAZULI_TILE_NUMBER(rows), kStreamingRows, [&](int n) { cover_by_tiles(n); });
      return Values();
    };
    Value* are_few = e.CreateICmpSLE(LAZULI_TILE_NUMBER(rows), e.integer(kStreamingRows));
    has_epilogue() ? many_rows() : e.branch(are_few, few_rows, many_rows);
    e.CreateRetVoid();
  }

 private:
  Value* zero() { return zeros(1)[0]; }
  Value* load_right(Value* row, int64_t vector) {
    return e.load(DType::I32, lanes_, e.at(row, vector * e.target.vector_bytes));
  }

  // A sum may be null, for none so far.
  void add_words(const Values& a, const Progress& at, int64_t words, Values& sums) {
    for (int64_t k = 0; k < words; ++k) {
      Small<Values> right;
      for (int j = 0; j < kernel_.vectors; ++j)
        right.push_back(products_.right(load_right(e.at(at.b, k * row_bytes_), j)));
      for (int i = 0, at_sum = 0; i < length(a); ++i) {
        Value* word = e.load(DType::I32, 1, e.at(e.at(a[i], at.a_offset), k * kWordBytes));
        const Values left = products_.left(e.splat(word, lanes_));
        for (int j = 0; j < kernel_.vectors; ++j, ++at_sum)
          sums[at_sum] = products_.add(sums[at_sum], left, right[j]);
      }
    }
  }

  Progress add_segment(const Values& a, Progress first, Value* depth) override {
    if (products_.right_bias() != 0) take_off_right_bias(a, first, depth);
    if (products_.left_bias() != 0) take_off_left_bias(first, depth);
    const int64_t words = products_.has_halves() ? kernel_.block_words : 1;
    Value* ahead = e.CreateMul(LAZULI_TILE_NUMBER(prefetch_step), e.integer(words));
    return steps(first, depth, words, [&](Progress& at) {
      if (products_.has_halves()) {
        Values halves(at.sums.size(), nullptr);
        add_words(a, at, words, halves);
        for (int k = 0; k < length(halves); ++k)
          at.sums[k] = e.CreateAdd(at.sums[k], products_.widened(halves[k]));
      } else {
        add_words(a, at, words, at.sums);
      }
      if (length(a) <= kStreamingRows) {
        stream_ahead(at.b, words);
      } else {
        e.prefetch(at.fetched);
        at.fetched = e.at(at.fetched, length(a) > kTall / 2 ? ahead : e.CreateLShr(ahead, 1));
      }
      at.a_offset = e.CreateAdd(at.a_offset, e.integer(words * kWordBytes));
      at.b = e.at(at.b, words * row_bytes_);
    });
  }

  // What the rows would sum to against codes of 0.
  void take_off_right_bias(const Values& a, Progress& at, Value* depth) {
    const Values zero_codes = products_.right(zero());
    const auto add = [&](Value* k, Value* mask, Values totals) {
      for (int i = 0; i < length(a); ++i) {
        Value* address = e.CreateGEP(e.getInt32Ty(), e.at(a[i], at.a_offset), k);
        totals[i] =
            products_.add(totals[i], {e.load(DType::I32, lanes_, address, mask)}, zero_codes);
      }
      return totals;
    };
    const Values biases = e.vector_loop(e.integer(0), depth, lanes_, zeros(length(a)), add);
    for (int i = 0; i < length(a); ++i) {
      Value* bias = e.splat(emit_across_lanes(e, Op::Add, DType::I32, biases[i]), lanes_);
      for (int k = i * kernel_.vectors; k < (i + 1) * kernel_.vectors; ++k)
        at.sums[k] = e.CreateSub(at.sums[k], bias);
    }
  }

  // And what the columns would against a row of zeros.
  void take_off_left_bias(Progress& at, Value* depth) {
    const Values zero_codes = products_.left(zero());
    const auto add = [&](Value* k, Values totals) {
      Value* row = e.at(at.b, e.CreateMul(k, e.integer(row_bytes_)));
      for (int j = 0; j < kernel_.vectors; ++j)
        totals[j] = products_.add(totals[j], zero_codes, {load_right(row, j)});
      return totals;
    };
    const Values biases = e.loop(e.integer(0), depth, 1, zeros(kernel_.vectors), add);
    for (int k = 0; k < length(at.sums); ++k)
      at.sums[k] = e.CreateSub(at.sums[k], biases[k % kernel_.vectors]);
  }

  ByteProducts products_;
};

}  // namespace

void emit_byte_tile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel) {
  ByteTile(module, target, kernel).run();
}

}  // namespace lazuli::cpu
