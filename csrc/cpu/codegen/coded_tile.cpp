// The register tiles of products of small integers. Each lane sums four byte products at a step.
#include <llvm/IR/IntrinsicsAArch64.h>
#include <llvm/IR/IntrinsicsX86.h>

#include "base/text.h"
#include "cpu/codegen/tile.h"

namespace lazuli::cpu {
namespace {

namespace intrinsic = llvm::Intrinsic;
using ir::Coding;
using llvm::Value;
using Values = Emitter::Values;

// The instructions that add four products of bytes to each lane.
class ByteProducts {
 public:
  ByteProducts(Emitter& e, Coding coding)
      : e(e),
        lanes_(e.target.lanes()),
        words_(e.type_of(DType::I32, lanes_)),
        halves_(e.type_of(DType::I16, 2 * lanes_)),
        bytes_(e.type_of(DType::I8, 4 * lanes_)),
        form_(choose(coding)),
        is_biased_(form_ == Vnni && coding != Coding::NibbleGroups) {}

  // Whether a step is one instruction, and so needs no registers of its own.
  [[nodiscard]] bool is_direct() const { return form_ == Vnni || form_ == NeonDot; }
  // Whether each code counts as 128 more than it is: VNNI wants one unsigned operand.
  [[nodiscard]] bool is_biased() const { return is_biased_; }

  // These do what an operand needs once, whatever it meets.
  Values right(Value* codes) {
    if (is_biased_) return {e.CreateXor(codes, llvm::ConstantInt::get(words_, 0x80808080))};
    if (form_ != SignedPairs) return left(codes);
    return {e.CreateBinaryIntrinsic(intrinsic::abs, as_bytes(codes), e.getFalse()), codes};
  }
  Values left(Value* codes) {
    if (form_ != Widened && form_ != Portable) return {codes};
    Value* pairs = e.CreateBitCast(codes, halves_);
    return {e.CreateAShr(e.CreateShl(pairs, 8), 8), e.CreateAShr(pairs, 8)};
  }

  // Whether `add` takes both halves of a step at once: the low nibbles, then the high ones.
  [[nodiscard]] bool takes_both_halves() const { return form_ == Pairs; }

  Value* add(Value* sums, const Values& a, const Values& b) {
    switch (form_) {
      case Vnni:
        return call(
            lanes_ == 16 ? intrinsic::x86_avx512_vpdpbusd_512 : intrinsic::x86_avx512_vpdpbusd_256,
            {sums, as_bytes(b[0]), as_bytes(a[0])});
      case NeonDot:
        return e.CreateIntrinsic(intrinsic::aarch64_neon_sdot, {words_, bytes_},
                                 {sums, as_bytes(a[0]), as_bytes(b[0])});
      case Pairs:
        return e.CreateAdd(sums, widen(e.CreateAdd(by_pairs(b[0], a[0]), by_pairs(b[1], a[1]))));
      case SignedPairs:
        return e.CreateAdd(sums, widen(by_pairs(b[0], call(intrinsic::x86_avx2_psign_b,
                                                           {as_bytes(a[0]), as_bytes(b[1])}))));
      default: return e.CreateAdd(sums, e.CreateAdd(wide(a[0], b[0]), wide(a[1], b[1])));
    }
  }

 private:
  enum Form : uint8_t {
    Vnni,
    NeonDot,
    // Unsigned by signed bytes, into 16 bits. That saturates unless the codes are nibbles, or their
    // signs have been moved to a left operand that is never -128.
    Pairs,
    SignedPairs,
    Widened,  // Even and odd bytes as 16-bit integers.
    Portable,
  };

  [[nodiscard]] Form choose(Coding coding) const {
    const auto has = [&](const char* feature) {
      return ("," + e.target.features + ",").find(str(",+", feature, ",")) != std::string::npos;
    };
    if (lanes_ == 4) return has("dotprod") ? NeonDot : Portable;
    if (has(lanes_ == 16 ? "avx512vnni" : "avxvnni")) return Vnni;
    if (coding == Coding::NibbleGroups) return Pairs;
    return coding == Coding::ByteGroups && lanes_ == 8 ? SignedPairs : Widened;
  }

  Value* as_bytes(Value* x) { return e.CreateBitCast(x, bytes_); }
  Value* call(intrinsic::ID id, const Values& operands) { return e.CreateIntrinsic(id, operands); }

  Value* by_pairs(Value* unsigned_bytes, Value* signed_bytes) {
    return call(
        lanes_ == 16 ? intrinsic::x86_avx512_pmaddubs_w_512 : intrinsic::x86_avx2_pmadd_ub_sw,
        {as_bytes(unsigned_bytes), as_bytes(signed_bytes)});
  }
  Value* widen(Value* pairs) { return wide(pairs, llvm::ConstantInt::get(halves_, 1)); }

  // The sums of neighbouring products of 16-bit integers.
  Value* wide(Value* a, Value* b) {
    if (form_ != Portable) {
      return call(lanes_ == 16 ? intrinsic::x86_avx512_pmaddw_d_512 : intrinsic::x86_avx2_pmadd_wd,
                  {a, b});
    }
    // A product of two bytes fits in 16 bits.
    Value* both = e.CreateBitCast(e.CreateMul(a, b), words_);
    return e.CreateAdd(e.CreateAShr(e.CreateShl(both, 16), 16), e.CreateAShr(both, 16));
  }

  Emitter& e;
  const int lanes_;
  llvm::Type* const words_;
  llvm::Type* const halves_;
  llvm::Type* const bytes_;
  const Form form_;
  const bool is_biased_;
};

class CodedTile : TileEmitter {
 public:
  CodedTile(llvm::Module& module, const Target& target, const MicroKernel& kernel)
      : TileEmitter(module, target, kernel), products_(e, kernel.coding) {}

  void run() {
    const bool in_place = kernel_.vectors == MicroKernel::kFewRows;
    const int most = products_.is_direct() && !in_place ? plan::kTileRows : plan::kTileRows / 2;
    for_rows(most, [&](Value* first, int rows) {
      a_ = row_addresses(first, rows);
      c_ = e.at(LAZULI_TILE_POINTER(c), e.CreateMul(first, e.integer(row_bytes_)));
      in_place ? along_depth() : has_groups(kernel_.coding) ? sum_groups() : sum_exactly();
    });
    e.CreateRetVoid();
  }

 private:
  [[nodiscard]] int count() const { return length(a_) * kernel_.vectors; }
  Values zeros() { return Values(count(), llvm::Constant::getNullValue(vector_of(DType::I32))); }
  llvm::Type* vector_of(DType dtype) { return e.type_of(dtype, lanes_); }
  Value* sums_at(int k) {
    return e.at(c_, k / kernel_.vectors * row_bytes_ +
                        int64_t{k % kernel_.vectors} * e.target.vector_bytes);
  }
  Value* broadcast(DType dtype, Value* address) {
    return e.splat(e.load(dtype, 1, address), lanes_);
  }

  Value* load_words(Value* b, int64_t vector) {
    Value* address = e.at(b, vector * e.target.vector_bytes);
    // So few rows wait for memory, and the processor's own prefetcher stops at each page.
    if (is_streaming() && vector * e.target.vector_bytes % plan::kLine == 0)
      e.prefetch(e.at(address, kStreamedAhead));
    return e.load(DType::I32, lanes_, address);
  }
  [[nodiscard]] bool is_streaming() const { return length(a_) <= 2; }

  // `state` is the sums, then the addresses in b and of the prefetch. Returns it after `steps`.
  Values multiply(const Values& state, Value* a_offset, Value* steps) {
    const int64_t halves = left_words_per_word(kernel_.coding);
    Value* b_step = LAZULI_TILE_NUMBER(b_step);
    Value* prefetch_step = LAZULI_TILE_NUMBER(prefetch_step);
    Value* end = e.CreateAdd(a_offset, e.CreateMul(steps, e.integer(halves * kWordBytes)));
    return e.loop(a_offset, end, halves * kWordBytes, state, [&](Value* offset, Values now) {
      Values words;
      for (int j = 0; j < kernel_.vectors; ++j) words.push_back(load_words(now[count()], j));
      const int64_t together = products_.takes_both_halves() ? halves : 1;
      for (int64_t first = 0; first < halves; first += together) {
        Small<Values> b(words.size());
        for (int64_t half = first; half < first + together; ++half) {
          for (int j = 0; j < kernel_.vectors; ++j) {
            b[j].append(products_.right(
                halves == 2 ? e.CreateAnd(e.CreateLShr(words[j], 4 * half), 0x0F0F0F0F)
                            : words[j]));
          }
        }
        for (int i = 0; i < length(a_); ++i) {
          Values a;
          for (int64_t half = first; half < first + together; ++half) {
            a.append(products_.left(
                broadcast(DType::I32, e.at(e.at(a_[i], offset), half * kWordBytes))));
          }
          for (int j = 0, k = i * kernel_.vectors; j < kernel_.vectors; ++j, ++k)
            now[k] = products_.add(now[k], a, b[j]);
        }
      }
      now[count()] = e.at(now[count()], b_step);
      if (!is_streaming()) e.prefetch(now.back());
      now.back() = e.at(now.back(), prefetch_step);
      return now;
    });
  }

  void clear_unless_accumulating() {
    const auto clear = [&] {
      for (int k = 0; k < count(); ++k) e.store(DType::I32, zeros()[k], sums_at(k));
      return Values();
    };
    e.branch(e.CreateIsNull(LAZULI_TILE_NUMBER(accumulate)), clear, [] { return Values(); });
  }

  // The integer sums fill the registers, so the scaled ones stay in the first-level cache.
  void sum_groups() {
    clear_unless_accumulating();
    Value* a_step = LAZULI_TILE_NUMBER(a_step);
    Value* b_step = LAZULI_TILE_NUMBER(b_step);
    constexpr int64_t kHeaderBytes = ir::kLeftHeaderWords * kWordBytes;
    Value* steps = e.CreateUDiv(e.CreateSub(a_step, e.integer(kHeaderBytes)),
                                e.integer(left_words_per_word(kernel_.coding) * kWordBytes));
    const auto segment = [&](Value* a_offset, Value* b_offset, Value* depth, const Values& fetch) {
      Value* groups = e.CreateUDiv(depth, e.CreateAdd(steps, e.integer(1)));
      const Values first{a_offset, e.at(LAZULI_TILE_POINTER(b), b_offset), fetch[0]};
      const Values last = e.loop(e.integer(0), groups, 1, first, [&](Value*, const Values& at) {
        Values state = zeros();
        state.append({e.at(at[1], b_step), at[2]});
        state = multiply(state, e.CreateAdd(at[0], e.integer(kHeaderBytes)), steps);
        add_scaled(state, at[0], at[1]);
        return Values{e.CreateAdd(at[0], a_step), state[count()], state.back()};
      });
      return Values{last.back()};
    };
    over_segments({LAZULI_TILE_POINTER(prefetch)}, segment);
  }

  GroupScale unbiased(GroupScale right) {
    if (!products_.is_biased()) return right;
    return {right.scale,
            multiply_add(right.scale, llvm::ConstantFP::get(vector_of(DType::F32), -128),
                         right.offset)};
  }

  void add_scaled(const Values& sums, Value* a_offset, Value* b) {
    for (int j = 0; j < kernel_.vectors; ++j) {
      const GroupScale right = unbiased(scale_of(load_words(b, j)));
      for (int i = 0, k = j; i < length(a_); ++i, k += kernel_.vectors)
        add_group(sums[k], left_header(e.at(a_[i], a_offset)), right, sums_at(k));
    }
  }

  // For groups of bytes that have not been packed. There is one segment, which counts the groups.
  // Each row has the lanes of its scaled sums, and then what the offsets add, alike in every lane.
  void along_depth() {
    const int rows = length(a_);
    Value* a_step = LAZULI_TILE_NUMBER(a_step);
    Value* words = e.CreateSub(e.CreateLShr(a_step, 2), e.integer(ir::kLeftHeaderWords));
    Value* group_bytes = e.CreateShl(e.CreateAdd(words, e.integer(1)), 2);
    Value* groups = e.word(LAZULI_TILE_POINTER(segments), 2);
    const auto none = [&](DType dtype, int count) {
      return Values(count, llvm::Constant::getNullValue(vector_of(dtype)));
    };
    const auto add = [&](Value* a_offset, Value* b, Values totals) {
      const auto multiply_words = [&](Value* k, Value* mask, Values sums) {
        const auto load = [&](Value* group, int64_t header) {
          Value* first = e.at(group, header * kWordBytes);
          return e.load(DType::I32, lanes_, e.CreateGEP(e.getInt32Ty(), first, k), mask);
        };
        if (kernel_.fetches_ahead)
          e.prefetch(e.at(e.CreateGEP(e.getInt32Ty(), b, k), kStreamedAhead));
        const Values right = products_.right(load(b, 1));
        for (int i = 0; i < rows; ++i) {
          const Values left = products_.left(load(e.at(a_[i], a_offset), ir::kLeftHeaderWords));
          sums[i] = products_.add(sums[i], left, right);
        }
        return sums;
      };
      const Values sums =
          e.target.cheap_masks
              ? e.vector_loop(e.integer(0), words, lanes_, none(DType::I32, rows), multiply_words)
              : e.loop(e.integer(0), words, lanes_, none(DType::I32, rows),
                       [&](Value* k, const Values& so_far) {
                         return multiply_words(k, nullptr, so_far);
                       });
      const GroupScale right = unbiased(scale_of(broadcast(DType::I32, b)));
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
      const Values totals = e.loop(e.integer(0), groups, 1, none(DType::F32, 2 * rows),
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

  void sum_exactly() {
    clear_unless_accumulating();
    const auto segment = [&](Value* a_offset, Value* b_offset, Value* depth, const Values& fetch) {
      Values state = zeros();
      if (products_.is_biased()) start_with_bias(state, a_offset, depth);
      state.append({e.at(LAZULI_TILE_POINTER(b), b_offset), fetch[0]});
      state = multiply(state, a_offset, depth);
      for (int k = 0; k < count(); ++k) {
        e.store(DType::I32, e.CreateAdd(state[k], e.load(DType::I32, lanes_, sums_at(k))),
                sums_at(k));
      }
      return Values{state.back()};
    };
    over_segments({LAZULI_TILE_POINTER(prefetch)}, segment);
  }

  // Takes off what the rows would sum to against codes of 0.
  void start_with_bias(Values& sums, Value* a_offset, Value* depth) {
    const Values zero_codes = products_.right(sums[0]);
    const auto add = [&](Value* k, Value* mask, Values totals) {
      for (int i = 0; i < length(a_); ++i) {
        Value* address = e.CreateGEP(e.getInt32Ty(), e.at(a_[i], a_offset), k);
        totals[i] =
            products_.add(totals[i], {e.load(DType::I32, lanes_, address, mask)}, zero_codes);
      }
      return totals;
    };
    const Values biases =
        e.vector_loop(e.integer(0), depth, lanes_, Values(a_.size(), sums[0]), add);
    for (int i = 0; i < length(a_); ++i) {
      Value* bias = e.CreateNeg(emit_across_lanes(e, Op::Add, DType::I32, biases[i]));
      std::fill_n(&sums[static_cast<size_t>(i) * kernel_.vectors], kernel_.vectors,
                  e.splat(bias, lanes_));
    }
  }

  ByteProducts products_;
  Values a_;  // The rows that are being multiplied.
  Value* c_ = nullptr;
};

}  // namespace

void emit_coded_tile(llvm::Module& module, const Target& target, const MicroKernel& kernel) {
  CodedTile(module, target, kernel).run();
}

}  // namespace lazuli::cpu
