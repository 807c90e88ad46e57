// The register tiles of products of small integers in groups. What the sums of a block are added to
// stays in the first-level cache.
#include "cpu/codegen/byte_products.h"
#include "cpu/codegen/tile.h"

namespace lazuli::cpu {
namespace {

using ir::Coding;
using ir::LeftGroup;

class GroupTile : TileEmitter {
 public:
  GroupTile(llvm::Module& module, const Target& target, const MicroKernel& kernel)
      : TileEmitter(module, target, kernel),
        products_(e, kernel),
        halves_(left_words_per_word(kernel.coding)) {}

  void run() {
    const bool in_place = kernel_.vectors == MicroKernel::kFewRows;
    if (halves_ > 1) {
      nibbles_ = e.stack_slot(vector_of(DType::I32));
      e.CreateStore(llvm::ConstantInt::get(vector_of(DType::I32), 0x0F0F0F0F), nibbles_);
    }
    height_ = products_.is_lean() && !in_place ? plan::kTileRows : plan::kTileRows / 2;
    for_rows(height_, [&](Value* first, int rows) {
      a_ = row_addresses(first, rows);
      c_ = e.at(LAZULI_TILE_POINTER(c), e.CreateMul(first, e.integer(row_bytes_)));
      in_place ? along_depth() : sum_groups();
    });
    e.CreateRetVoid();
  }

 private:
  // Where the steps have come to: in each row of a, in b, and with the prefetch.
  struct Position {
    Value *a, *b, *fetched;

    [[nodiscard]] Values values() const { return {a, b, fetched}; }
    static Position of(const Values& values) { return {values[0], values[1], values[2]}; }
  };

  [[nodiscard]] int count() const { return length(a_) * kernel_.vectors; }
  llvm::Type* vector_of(DType dtype) { return e.type_of(dtype, lanes_); }
  Value* zero(DType dtype = DType::I32) { return llvm::Constant::getNullValue(vector_of(dtype)); }
  Value* plus(Value* x, int64_t bytes) { return e.CreateAdd(x, e.integer(bytes)); }
  Value* sums_at(int k) {
    return e.at(c_, k / kernel_.vectors * row_bytes_ +
                        int64_t{k % kernel_.vectors} * e.target.vector_bytes);
  }
  Value* broadcast(Value* address) { return e.splat(e.load(DType::I32, 1, address), lanes_); }
  void add_to(Value* address, Value* sums) {
    e.store(DType::I32, e.CreateAdd(sums, e.load(DType::I32, lanes_, address)), address);
  }

  [[nodiscard]] bool is_streaming() const { return length(a_) <= kStreamingRows; }

  // Moves on by some rows of the panel, and asks for what will be needed.
  void advance(Position& at, int64_t rows) {
    if (is_streaming()) stream_ahead(at.b, rows);
    for (int64_t row = 0; !is_streaming() && row < rows; row += plan::kTileRows / height_) {
      e.prefetch(at.fetched);
      at.fetched = e.at(at.fetched, LAZULI_TILE_NUMBER(prefetch_step));
    }
    at.b = e.at(at.b, rows * row_bytes_);
  }

  // The operands that a row of the panel gives for the word `half` of a.
  Small<Values> load_right(Value* row, int64_t half) {
    // There are no registers to keep the words in for their high nibbles, nor the mask.
    const auto reload = [&](Value* address) {
      return e.CreateAlignedLoad(vector_of(DType::I32), address, llvm::Align(kWordBytes), true);
    };
    Small<Values> b;
    for (int64_t j = 0; j < kernel_.vectors; ++j) {
      Value* address = e.at(row, j * e.target.vector_bytes);
      b.push_back(products_.right(
          halves_ == 1 ? e.load(DType::I32, lanes_, address)
                       : e.CreateAnd(e.CreateLShr(reload(address), 4 * half), reload(nibbles_))));
    }
    return b;
  }

  void add_products(std::span<Value*> sums, Value* word, const Small<Values>& b) {
    const Values a = products_.left(broadcast(word));
    for (int j = 0; j < kernel_.vectors; ++j) sums[j] = products_.add(sums[j], a, b[j]);
  }

  // So many words of the panel.
  void unrolled_steps(Values& sums, Position& at, int64_t words) {
    for (int64_t k = 0; k < words * halves_; ++k, at.a = plus(at.a, kWordBytes)) {
      const Small<Values> b = load_right(e.at(at.b, k / halves_ * row_bytes_), k % halves_);
      for (size_t i = 0; i < a_.size(); ++i)
        add_products(std::span(sums).subspan(i * kernel_.vectors), e.at(a_[i], at.a), b);
    }
    advance(at, words);
  }

  void steps(Values& sums, Position& at, Value* words) {
    Values state = at.values();
    for (Value* sum : sums) state.push_back(sum != nullptr ? sum : zero());
    const auto turn = [&](Value* /*k*/, const Values& now) {
      Position inside = Position::of(now);
      Values own(now.begin() + 3, now.end());
      unrolled_steps(own, inside, 1);
      Values next = inside.values();
      next.append(own);
      return next;
    };
    state = e.loop(e.CreateNeg(words), e.integer(0), 1, state, turn);
    at = Position::of(state);
    sums.assign(state.begin() + 3, state.end());
  }

  void clear_unless_accumulating() {
    const auto clear = [&] {
      for (int k = 0; k < count(); ++k) e.store(DType::I32, zero(), sums_at(k));
      return Values();
    };
    e.branch(e.CreateIsNull(LAZULI_TILE_NUMBER(accumulate)), clear, [] { return Values(); });
  }

  // Of a group, from the bytes that it takes of a row of a.
  Value* count_blocks() {
    if (!kernel_.has_multipliers) return e.integer(1);
    return e.CreateUDiv(plus(LAZULI_TILE_NUMBER(a_step), -LeftGroup::kHeaderWords * kWordBytes),
                        e.integer((2 + kernel_.block_words * halves_) * kWordBytes));
  }

  // `starts` is where the block's start lies in each row of a. `finish` gets each row's sums.
  void sum_block(Position& at, Value* starts, llvm::function_ref<void(int, const Values&)> finish) {
    const auto first_sums = [&](int i) {
      return Values(kernel_.vectors,
                    products_.has_halves() ? broadcast(e.at(a_[i], starts)) : nullptr);
    };
    // A short block of the panel stays in registers while the rows go by, which spreads the stores
    // of their totals. With registers for all sums, a part of a tile does better to spread its
    // loads.
    const bool is_tall = length(a_) == plan::kTileRows;
    if (kernel_.has_multipliers && halves_ == 1 && (products_.has_halves() || is_tall)) {
      Small<Small<Values>> b;
      for (int64_t k = 0; k < kernel_.block_words; ++k)
        b.push_back(load_right(e.at(at.b, k * row_bytes_), 0));
      for (int i = 0; i < length(a_); ++i) {
        Values sums = first_sums(i);
        for (int64_t k = 0; k < kernel_.block_words; ++k)
          add_products(sums, e.at(e.at(a_[i], at.a), k * kWordBytes), b[k]);
        finish(i, sums);
      }
      at.a = plus(at.a, kernel_.block_words * kWordBytes);
      return advance(at, kernel_.block_words);
    }
    Values sums;
    for (int i = 0; i < length(a_); ++i) sums.append(first_sums(i));
    // A longer block hides its loop's counting.
    constexpr int kMostUnrolled = 4;
    if (kernel_.block_words * halves_ > kMostUnrolled) {
      steps(sums, at, e.integer(kernel_.block_words));
    } else {
      unrolled_steps(sums, at, kernel_.block_words);
    }
    for (int64_t i = 0; i < length(a_); ++i) {
      const auto* first = sums.begin() + i * kernel_.vectors;
      finish(static_cast<int>(i), Values(first, first + kernel_.vectors));
    }
  }

  void sum_groups() {
    clear_unless_accumulating();
    Value* blocks = count_blocks();
    Value* apart = e.CreateMul(blocks, e.integer(kWordBytes));
    Value* group_words = plus(e.CreateMul(blocks, e.integer(kernel_.block_words)), 1);
    Value* totals = e.stack_slot(llvm::ArrayType::get(vector_of(DType::I32), count()));
    const auto total_at = [&](int64_t k) { return e.at(totals, k * e.target.vector_bytes); };
    const auto add_block = [&](Value* multipliers, const Values& now) {
      Position at = Position::of(now);
      sum_block(at, e.CreateAdd(multipliers, apart), [&](int i, const Values& sums) {
        Value* multiplier = broadcast(e.at(a_[i], multipliers));
        for (int j = 0; j < kernel_.vectors; ++j)
          add_to(total_at(i * kernel_.vectors + j), products_.widened(sums[j], multiplier));
      });
      return at.values();
    };
    const auto add_whole_group = [&](Value*, const Values& now) {
      const Position header = Position::of(now);
      Value* multipliers = plus(header.a, LeftGroup::kHeaderWords * kWordBytes);
      Position at{e.CreateAdd(multipliers, e.CreateShl(apart, 1)), header.b, header.fetched};
      advance(at, 1);
      if (!kernel_.has_multipliers) {
        Values sums;
        sum_block(at, e.CreateAdd(multipliers, apart),
                  [&](int /*row*/, const Values& own) { sums.append(own); });
        add_scaled(header, bias(), [&](int k) { return products_.widened(sums[k]); });
        return at.values();
      }
      // Such totals are too long for fp32, so their bias comes off while they are integers.
      for (int i = 0, k = 0; i < length(a_); ++i) {
        Value* steps = broadcast(e.at(e.at(a_[i], header.a), LeftGroup::kStepsWord * kWordBytes));
        Value* start = e.CreateMul(steps, llvm::ConstantInt::getSigned(steps->getType(), -bias()));
        for (int j = 0; j < kernel_.vectors; ++j)
          e.store(DType::I32, bias() != 0 ? start : zero(), total_at(k++));
      }
      const Values end =
          e.loop(multipliers, e.CreateAdd(multipliers, apart), kWordBytes, at.values(), add_block);
      add_scaled(header, 0, [&](int k) { return e.load(DType::I32, lanes_, total_at(k)); });
      return end;
    };
    const auto segment = [&](Value* a_offset, Value* b_offset, Value* depth, const Values& fetch) {
      const Position first{a_offset, e.at(LAZULI_TILE_POINTER(b), b_offset), fetch[0]};
      return Values{e.loop(e.integer(0), e.CreateUDiv(depth, group_words), 1, first.values(),
                           add_whole_group)[2]};
    };
    over_segments({LAZULI_TILE_POINTER(prefetch)}, segment);
  }

  // For sums in which each code has counted as `bias` more than it is.
  GroupScale unbiased(GroupScale right, int64_t bias) {
    if (bias == 0) return right;
    Value* factor = llvm::ConstantFP::get(vector_of(DType::F32), static_cast<double>(-bias));
    return {right.scale, multiply_add(right.scale, factor, right.offset)};
  }

  // Halves have started from a sum that takes off the middle code.
  [[nodiscard]] int64_t bias() const {
    return products_.right_bias() - (products_.has_halves() ? middle_code(kernel_.coding) : 0);
  }

  void add_scaled(Position header, int64_t bias, llvm::function_ref<Value*(int)> sums) {
    for (int j = 0; j < kernel_.vectors; ++j) {
      Value* words = e.load(DType::I32, lanes_, e.at(header.b, int64_t{j} * e.target.vector_bytes));
      const GroupScale right = unbiased(scale_of(words), bias);
      for (int i = 0, k = j; i < length(a_); ++i, k += kernel_.vectors)
        add_group(sums(k), left_header(e.at(a_[i], header.a)), right, sums_at(k));
    }
  }

  // Those of the blocks that a vector of words meets, each in its lanes.
  Value* spread_multipliers(Value* first) {
    if (!kernel_.has_multipliers) return nullptr;
    const int blocks = lanes_ / kernel_.block_words;
    Value* spread = broadcast(first);
    for (int i = 1; i < blocks; ++i) {
      Value* is_before = e.CreateICmpSLT(e.lane_numbers(e.getInt32Ty(), lanes_),
                                         e.splat(e.getInt32(i * kernel_.block_words), lanes_));
      spread = e.CreateSelect(is_before, spread, broadcast(e.at(first, i * kWordBytes)));
    }
    return spread;
  }

  // For groups of bytes that have not been packed. There is one segment, which counts the groups.
  // Each row has the lanes of its scaled sums, and then what the offsets add, alike in every lane.
  void along_depth() {
    const int rows = length(a_);
    Value* a_step = LAZULI_TILE_NUMBER(a_step);
    Value* blocks = count_blocks();
    Value* words = e.CreateMul(blocks, e.integer(kernel_.block_words));
    Value* first_code = plus(e.CreateShl(blocks, 1), LeftGroup::kHeaderWords);
    Value* group_bytes = e.CreateShl(plus(words, 1), 2);
    Value* groups = e.word(LAZULI_TILE_POINTER(segments), 2);
    const auto word = [&](Value* group, Value* i) { return e.CreateGEP(e.getInt32Ty(), group, i); };
    const auto add = [&](Value* a_offset, Value* b, Values totals) {
      const auto multiply_words = [&](Value* k, Value* mask, Values sums) {
        if (kernel_.fetches_ahead) e.prefetch(e.at(word(b, k), kStreamedAhead));
        const Values right = products_.right(e.load(DType::I32, lanes_, word(b, plus(k, 1)), mask));
        Value* multiplier =
            plus(e.CreateUDiv(k, e.integer(kernel_.block_words)), LeftGroup::kHeaderWords);
        for (int i = 0; i < rows; ++i) {
          Value* group = e.at(a_[i], a_offset);
          Value* left = e.load(DType::I32, lanes_, word(group, e.CreateAdd(first_code, k)), mask);
          sums[i] = e.CreateAdd(
              sums[i], products_.widened(products_.add(nullptr, products_.left(left), right),
                                         spread_multipliers(word(group, multiplier))));
        }
        return sums;
      };
      const Values sums =
          e.target.cheap_masks
              ? e.vector_loop(e.integer(0), words, lanes_, Values(rows, zero()), multiply_words)
              : e.loop(e.integer(0), words, lanes_, Values(rows, zero()),
                       [&](Value* k, const Values& so_far) {
                         return multiply_words(k, nullptr, so_far);
                       });
      const GroupScale right = unbiased(scale_of(broadcast(b)), products_.right_bias());
      for (int i = 0; i < rows; ++i) {
        const LeftHeader left = left_header(e.at(a_[i], a_offset));
        Value* scaled = e.CreateFMul(e.CreateSIToFP(sums[i], vector_of(DType::F32)), right.scale);
        totals[i] = multiply_add(scaled, left.step, totals[i]);
        totals[rows + i] = multiply_add(right.offset, left.sum, totals[rows + i]);
      }
      return totals;
    };
    e.loop(e.integer(0), LAZULI_TILE_NUMBER(columns), 1, {}, [&](Value* column, const Values&) {
      Value* b = e.at(LAZULI_TILE_POINTER(b), e.CreateMul(column, LAZULI_TILE_NUMBER(b_step)));
      const Values totals = e.loop(e.integer(0), groups, 1, zeros_of(DType::F32, 2 * rows),
                                   [&](Value* group, const Values& so_far) {
                                     return add(e.CreateMul(group, a_step),
                                                e.at(b, e.CreateMul(group, group_bytes)), so_far);
                                   });
      for (int i = 0; i < rows; ++i) {
        Value* scaled = emit_across_lanes(e, Op::Add, DType::F32, totals[i]);
        e.store(DType::F32,
                e.CreateFAdd(scaled, e.CreateExtractElement(totals[rows + i], uint64_t{0})),
                e.CreateGEP(e.getFloatTy(), e.at(c_, i * row_bytes_), column));
      }
      return Values();
    });
  }

  Values zeros_of(DType dtype, int count) { return Values(count, zero(dtype)); }

  ByteProducts products_;
  const int64_t halves_;  // The words of a that meet one of b.
  Values a_;              // The rows that are being multiplied.
  int height_ = 0;
  Value* nibbles_ = nullptr;  // Where their mask lies.
  Value* c_ = nullptr;
};

}  // namespace

void emit_group_tile(llvm::Module& module, const Target& target, const MicroKernel& kernel) {
  GroupTile(module, target, kernel).run();
}

}  // namespace lazuli::cpu
