// Rounds floats to the groups that a product with quantized weights reads (ir::LeftGroup).
#include <llvm/ADT/Sequence.h>

#include "cpu/codegen/emitter.h"

namespace lazuli::cpu {
namespace {

namespace intrinsic = llvm::Intrinsic;
using ir::LeftGroup;
using llvm::Value;
using Values = Emitter::Values;

class Encoder {
 public:
  Encoder(llvm::Module& module, const Target& target, const EncodeKernel& kernel)
      : e(module, target, "ppii"),
        kernel_(kernel),
        blocks_(e.word(e.argument(1), 0)),
        most_(e.CreateSIToFP(e.word(e.argument(1), 1), e.getFloatTy())),
        units_(number(LeftGroup::units_in_a_bound(kernel.bounds_sums))) {}

  // Each stage waits long for the one before, so it goes through several groups, whose work
  // overlaps.
  void run() {
    constexpr int64_t kGroupsAtOnce = 16;
    Value* groups = e.argument(3);
    e.loop(e.integer(0), groups, kGroupsAtOnce, {}, [&](Value* first, const Values&) {
      Value* end = e.smaller(e.CreateAdd(first, e.integer(kGroupsAtOnce)), groups);
      for (const auto stage : {&Encoder::find_step, &Encoder::find_multipliers, &Encoder::round}) {
        e.loop(first, end, 1, {}, [&](Value* group, const Values&) {
          enter(group);
          (this->*stage)();
          return Values();
        });
      }
      return Values();
    });
    e.CreateRetVoid();
  }

 private:
  void enter(Value* group) {
    Value* size = first_of(blocks_);
    Value* words = e.CreateAdd(e.CreateMul(blocks_, e.integer(2 + kernel_.block / 4)),
                               e.integer(LeftGroup::kHeaderWords));
    from_ = word(e.word(e.argument(0), 0, e.getPtrTy()), e.CreateMul(group, size));
    header_ = word(e.word(e.argument(0), 1, e.getPtrTy()), e.CreateMul(group, words));
    multipliers_ = word(header_, e.integer(LeftGroup::kHeaderWords));
    starts_ = word(multipliers_, blocks_);
    codes_ = word(starts_, blocks_);
  }

  Value* number(double value) { return llvm::ConstantFP::get(e.getFloatTy(), value); }
  Value* times(Value* x, double factor) {
    return e.CreateFMul(x, llvm::ConstantFP::get(x->getType(), factor));
  }
  Value* word(Value* array, Value* i) { return e.CreateGEP(e.getInt32Ty(), array, i); }
  Value* first_of(Value* block) { return e.CreateMul(block, e.integer(kernel_.block)); }
  Value* floats_of(Value* block) {
    return e.load(DType::F32, kernel_.block, word(from_, first_of(block)));
  }
  Value* bits_of(Value* x) {
    return e.CreateBitCast(x, x->getType()->getWithNewType(e.getInt32Ty()));
  }

  // Magnitudes are ordered as their bits are, with NaN last.
  Value* larger(Value* x, Value* y) {
    return e.CreateBitCast(e.CreateBinaryIntrinsic(intrinsic::smax, bits_of(x), bits_of(y)),
                           x->getType());
  }

  // Each lane trades places with the one whose number differs in this bit.
  Value* swapped(Value* x, int bit) {
    Small<int, 16> lanes;
    for (int i = 0; i < Emitter::lanes_of(x); ++i) lanes.push_back(i ^ bit);
    return e.CreateShuffleVector(x, lanes);
  }

  // Combines the lanes that stand for the same byte of each word.
  Value* over_words(Value* x, llvm::function_ref<Value*(Value*, Value*)> combine) {
    const auto lanes = [&](Value* from, int first, int count) {
      return e.CreateShuffleVector(from, llvm::to_vector(llvm::seq(first, first + count)));
    };
    Value* two_words = lanes(x, 0, 8);
    for (int first = 8; first < kernel_.block; first += 8)
      two_words = combine(two_words, lanes(x, first, 8));
    return combine(lanes(two_words, 0, 4), lanes(two_words, 4, 4));
  }

  // Of a block, in each of four lanes.
  Value* bound_of(Value* x) {
    const auto largest = [&](Value* a, Value* b) { return larger(a, b); };
    Value* bound = e.CreateUnaryIntrinsic(intrinsic::fabs, x);
    if (!kernel_.bounds_sums) {
      bound = over_words(bound, largest);
      bound = larger(bound, swapped(bound, 1));
    } else {
      bound = times(bound, 0.125);
      Value* pairs = e.CreateFAdd(bound, swapped(bound, 1));
      Value* halves = over_words(pairs, [&](Value* a, Value* b) { return e.CreateFAdd(a, b); });
      bound = larger(over_words(pairs, largest), times(halves, 0.5));
    }
    return larger(bound, swapped(bound, 2));
  }

  // It leaves each block's bound in the place of its multiplier.
  void find_step() {
    const auto add = [&](Value* block, const Values& so_far) {
      Value* bound = bound_of(floats_of(block));
      e.store(DType::F32, e.CreateExtractElement(bound, uint64_t{0}), word(multipliers_, block));
      return Values{larger(so_far[0], bound)};
    };
    Value* largest = e.loop(e.integer(0), blocks_, 1, {e.splat(number(0), 4)}, add)[0];
    Value* step =
        e.CreateFDiv(e.CreateExtractElement(largest, uint64_t{0}), e.CreateFMul(units_, most_));
    Value* least = number(LeftGroup::kLeastStep);
    step = e.CreateSelect(e.CreateFCmpOLT(step, least), least, step);
    // An infinite one becomes NaN.
    e.store(DType::F32, e.CreateFAdd(step, e.CreateFSub(step, step)), header_);
  }

  // It leaves each block's unit in the place of its start.
  void find_multipliers() {
    // Only groups that bound their sums are sure to have several blocks.
    const int lanes = !kernel_.bounds_sums ? 1 : e.target.cheap_masks ? e.target.lanes() : 4;
    Value* step = e.splat(e.load(DType::F32, 1, header_), lanes);
    Value* bound_of_a_step = e.CreateFMul(step, e.splat(units_, lanes));
    Value* least = e.splat(number(1), lanes);
    Value* most = e.splat(most_, lanes);
    e.vector_loop(e.integer(0), blocks_, lanes, {}, [&](Value* block, Value* mask, const Values&) {
      Value* bounds = e.load(DType::F32, lanes, word(multipliers_, block), mask);
      Value* steps = e.CreateUnaryIntrinsic(intrinsic::ceil, e.CreateFDiv(bounds, bound_of_a_step));
      steps = e.CreateSelect(e.CreateFCmpOGT(steps, least), steps, least);
      steps = e.CreateSelect(e.CreateFCmpOLT(steps, most), steps, most);
      Value* whole = e.CreateFPToSI(steps, e.type_of(DType::I32, lanes));
      e.store(DType::I32, e.CreateOr(whole, e.CreateShl(whole, 16)), word(multipliers_, block),
              mask);
      e.store(DType::F32, e.CreateFMul(steps, step), word(starts_, block), mask);
      return Values();
    });
  }

  void round() {
    // Added to this, a small float is rounded to the integer in the sum's low 16 bits.
    constexpr double kRounder = 0x1.8p23;
    const auto add = [&](Value* block, const Values& sum) {
      Value* x = e.CreateFDiv(floats_of(block),
                              e.splat(e.load(DType::F32, 1, word(starts_, block)), kernel_.block));
      Value* codes = bits_of(e.CreateFAdd(x, llvm::ConstantFP::get(x->getType(), kRounder)));
      e.store(DType::I8, e.CreateTrunc(codes, e.type_of(DType::I8, kernel_.block)),
              e.at(codes_, first_of(block)));
      Value* halves = over_words(codes, [&](Value* a, Value* b) { return e.CreateAdd(a, b); });
      halves = e.CreateAdd(halves, swapped(halves, 1));
      Value* both = e.getInt32(0);
      for (int64_t half = 0; half < 2; ++half) {
        Value* own = e.CreateTrunc(e.CreateExtractElement(halves, 2 * half), e.getInt16Ty());
        e.store(DType::I16, e.CreateNeg(e.CreateMul(own, e.getInt16(middle_code(kernel_.coding)))),
                e.at(word(starts_, block), 2 * half));
        both = e.CreateAdd(both, e.CreateSExt(own, e.getInt32Ty()));
      }
      Value* multiplier = e.CreateLShr(e.load(DType::I32, 1, word(multipliers_, block)), 16);
      return Values{e.CreateAdd(sum[0], e.CreateMul(both, multiplier))};
    };
    Value* steps = e.loop(e.integer(0), blocks_, 1, {e.getInt32(0)}, add)[0];
    e.store(DType::F32,
            e.CreateFMul(e.load(DType::F32, 1, header_), e.CreateSIToFP(steps, e.getFloatTy())),
            e.at(header_, sizeof(float)));
    e.store(DType::I32, steps, word(header_, e.integer(LeftGroup::kStepsWord)));
  }

  Emitter e;
  const EncodeKernel& kernel_;
  Value* const blocks_;
  Value* const most_;   // The largest multiplier.
  Value* const units_;  // In a bound.
  // Of the group at hand:
  Value *from_ = nullptr, *header_ = nullptr;
  Value *multipliers_ = nullptr, *starts_ = nullptr, *codes_ = nullptr;
};

}  // namespace

void emit_kernel(llvm::Module& module, const Target& target, const EncodeKernel& kernel) {
  Encoder(module, target, kernel).run();
}

}  // namespace lazuli::cpu
