// Attention for few queries. Vectors run along the features. A tile of queries goes through its
// keys in blocks, with an online softmax, and leaves its sums unscaled beside its peak and total.
#include <llvm/ADT/Sequence.h>

#include <cmath>

#include "cpu/codegen/emitter.h"
#include "plan/calls.h"

namespace lazuli::cpu {
namespace {

using llvm::Value;
using Values = Emitter::Values;

// A block's keys and values stay in the first-level cache, and its sums round as short ones do.
constexpr int64_t kBlock = 64;
// The keys, or the vectors of a value, that a tile has in registers for each query.
constexpr int kAtOnce = 4;
// Rows may lie anywhere, so each is asked for about as long before as memory takes to deliver it.
constexpr int64_t kKeysAhead = 16;

class AttentionEmitter {
 public:
  AttentionEmitter(llvm::Module& module, const Target& target, const AttentionKernel& kernel)
      : e(module, target, "ppii"), kernel_(kernel), lanes_(target.lanes()) {}

  void run() {
    int64_t next = 0;
    Value* keys = nullptr;
    Value* parts = nullptr;
    for (Value** number :
         {&keys, &stored_, &width_, &value_width_, &key_step_, &value_step_, &parts})
      *number = e.word(e.argument(1), next++);
    column_steps_ = e.at(e.argument(1), 8 * next);
    scores_ = e.stack_slot(llvm::ArrayType::get(e.getFloatTy(), kernel_.tile * kBlock));
    find_range(keys, parts);
    e.loop(e.integer(0), e.argument(3), kernel_.tile, {}, [&](Value* first, const Values&) {
      // A last, short tile does its last query several times.
      columns_.clear();
      for (int i = 0; i < kernel_.tile; ++i) {
        columns_.push_back(
            e.smaller(e.CreateAdd(first, e.integer(i)), e.CreateSub(e.argument(3), e.integer(1))));
      }
      attend();
      return Values();
    });
    e.CreateRetVoid();
  }

 private:
  Value* address(FewQueries::Operand operand) {
    return e.word(e.argument(0), operand, e.getPtrTy());
  }
  Values addresses(FewQueries::Operand operand) {
    Values all;
    for (Value* column : columns_)
      all.push_back(e.at(address(operand), e.CreateMul(column, e.word(column_steps_, operand))));
    return all;
  }
  Value* float_at(Value* array, Value* i) { return e.CreateGEP(e.getFloatTy(), array, i); }
  Value* score_at(int query, Value* i) { return float_at(e.at(scores_, 4 * kBlock * query), i); }
  Value* number(double value) { return e.constant(DType::F32, ir::to_word(value)); }
  Value* op(Op which, const Values& operands) {
    return emit_scalar(e, which, DType::F32, DType::F32, operands);
  }
  Value* multiply_add(Value* x, Value* y, Value* z) {
    return e.CreateIntrinsic(x->getType(), llvm::Intrinsic::fmuladd, {x, y, z});
  }
  Value* clamped(Value* x, Value* least, Value* most) {
    return e.CreateBinaryIntrinsic(llvm::Intrinsic::smax, e.smaller(x, most), least);
  }
  Value* integer_at(Value* at) { return e.CreateSExt(e.load(DType::I32, 1, at), e.getInt64Ty()); }
  [[nodiscard]] Values zeros(int count) {
    return Values(count, llvm::Constant::getNullValue(e.type_of(DType::F32, lanes_)));
  }

  void find_range(Value* keys, Value* parts) {
    Value* first = e.integer(0);
    Value* end = keys;
    if (kernel_.has_range) {
      first = clamped(integer_at(address(FewQueries::First)), first, keys);
      end = clamped(integer_at(address(FewQueries::End)), first, keys);
    }
    const auto start_of = [&](Value* part) {
      return e.CreateAdd(first, e.CreateUDiv(e.CreateMul(e.CreateSub(end, first), part), parts));
    };
    Value* part = e.word(e.argument(0), FewQueries::Part);
    begin_ = start_of(part);
    end_ = start_of(e.CreateAdd(part, e.integer(1)));
  }

  // Where a key lies. One past the range stands for the last.
  Value* slot_of(Value* key) {
    key = e.smaller(key, e.CreateSub(end_, e.integer(1)));
    if (!kernel_.has_slots) return key;
    return clamped(integer_at(e.CreateGEP(e.getInt32Ty(), address(FewQueries::Slots), key)),
                   e.integer(0), e.CreateSub(stored_, e.integer(1)));
  }
  Value* key_at(Value* slot) {
    return e.at(address(FewQueries::Key), e.CreateMul(slot, key_step_));
  }
  Value* value_at(Value* slot) {
    return e.at(address(FewQueries::Value), e.CreateMul(slot, value_step_));
  }
  Value* features(Value* row, Value* i, Value* mask) {
    Value* at = e.CreateGEP(e.type_of(kernel_.dtype), row, i);
    return emit_convert(e, e.load(kernel_.dtype, lanes_, at, mask), kernel_.dtype, DType::F32);
  }
  void fetch(const Values& rows, Value* width) {
    Value* bytes = e.CreateMul(width, e.integer(size_of(kernel_.dtype)));
    e.loop(e.integer(0), bytes, plan::kLine, {}, [&](Value* at, const Values&) {
      for (Value* row : rows) e.prefetch(e.at(row, at));
      return Values();
    });
  }

  // The state is each query's peak, and then each one's total.
  void attend() {
    const int tile = kernel_.tile;
    e.vector_loop(e.integer(0), value_width_, lanes_, {},
                  [&](Value* i, Value* mask, const Values&) {
                    for (Value* sums : addresses(FewQueries::Sums))
                      e.store(DType::F32, zeros(1)[0], float_at(sums, i), mask);
                    return Values();
                  });
    Values state(tile, number(-INFINITY));
    state.append(tile, number(0));
    const auto block = [&](Value* first, Values so_far) {
      Value* count = e.smaller(e.CreateSub(end_, first), e.integer(kBlock));
      multiply_keys(first, count);
      Values fades;
      for (int i = 0; i < tile; ++i)
        fades.push_back(weigh(i, first, count, so_far[i], so_far[tile + i]));
      add_values(first, count, fades);
      return so_far;
    };
    state = e.branch(
        e.CreateICmpSLT(begin_, end_), [&] { return e.loop(begin_, end_, kBlock, state, block); },
        [&] { return state; });
    Values results = addresses(FewQueries::Peak);
    results.append(addresses(FewQueries::Total));
    for (int i = 0; i < length(results); ++i) e.store(DType::F32, state[i], results[i]);
  }

  // The sums of the lanes of four vectors, as one vector of four.
  Value* lane_sums(Values vectors) {
    const auto add_neighbours = [&](Value* x, Value* y) {
      Small<int, 16> even;
      Small<int, 16> odd;
      for (int lane = 0; lane < lanes_; ++lane) {
        even.push_back(lane / 4 * 4 + lane % 2 * 2 + (lane % 4 < 2 ? 0 : lanes_));
        odd.push_back(even.back() + 1);
      }
      return e.CreateFAdd(e.CreateShuffleVector(x, y, even), e.CreateShuffleVector(x, y, odd));
    };
    Value* low = add_neighbours(vectors[0], vectors[1]);
    Value* sums = add_neighbours(low, add_neighbours(vectors[2], vectors[3]));
    for (int half = lanes_ / 2; half >= kAtOnce; half /= 2) {
      low = e.CreateShuffleVector(sums, llvm::to_vector(llvm::seq(0, half)));
      sums = e.CreateFAdd(low,
                          e.CreateShuffleVector(sums, llvm::to_vector(llvm::seq(half, 2 * half))));
    }
    return sums;
  }

  void multiply_keys(Value* first, Value* count) {
    const Values queries = addresses(FewQueries::Query);
    e.loop(e.integer(0), count, kAtOnce, {}, [&](Value* j, const Values&) {
      Values keys;
      Values later_keys;
      Values values;
      for (int k = 0; k < kAtOnce; ++k) {
        Value* key = e.CreateAdd(e.CreateAdd(first, j), e.integer(k));
        Value* slot = slot_of(key);
        keys.push_back(key_at(slot));
        values.push_back(value_at(slot));
        later_keys.push_back(key_at(slot_of(e.CreateAdd(key, e.integer(kKeysAhead)))));
      }
      fetch(later_keys, width_);
      fetch(values, value_width_);
      const Values products = e.vector_loop(
          e.integer(0), width_, lanes_, zeros(kernel_.tile * kAtOnce),
          [&](Value* at, Value* mask, Values sums) {
            Values left;
            for (Value* query : queries)
              left.push_back(e.load(DType::F32, lanes_, float_at(query, at), mask));
            for (int k = 0; k < kAtOnce; ++k) {
              Value* right = features(keys[k], at, mask);
              for (int i = 0; i < kernel_.tile; ++i)
                sums[i * kAtOnce + k] = multiply_add(left[i], right, sums[i * kAtOnce + k]);
            }
            return sums;
          });
      const auto* own = products.begin();
      for (int i = 0; i < kernel_.tile; ++i, own += kAtOnce)
        e.store(DType::F32, lane_sums({own, own + kAtOnce}), score_at(i, j));
      return Values();
    });
  }

  // Turns a query's products into weights. Returns by how much what came before them fades.
  Value* weigh(int query, Value* first, Value* count, Value*& peak, Value*& total) {
    // Replaces each score, and combines the new ones.
    const auto update = [&](Op combine, double identity, const auto& change) {
      const auto step = [&](Value* j, Value* mask, const Values& so_far) {
        Value* x = change(e.load(DType::F32, lanes_, score_at(query, j), mask), j, mask);
        e.store(DType::F32, x, score_at(query, j));
        Value* combined = op(combine, {so_far[0], x});
        return Values{mask == nullptr ? combined : e.CreateSelect(mask, combined, so_far[0])};
      };
      const Values all =
          e.vector_loop(e.integer(0), count, lanes_, {e.splat(number(identity), lanes_)}, step);
      return emit_across_lanes(e, combine, DType::F32, all[0]);
    };
    Value* scale = e.load(DType::F32, 1, addresses(FewQueries::Scale)[query]);
    Value* bias = float_at(addresses(FewQueries::Bias)[query], first);
    Value* largest = update(Op::Max, -INFINITY, [&](Value* product, Value* j, Value* mask) {
      Value* score = op(Op::Mul, {product, scale});
      if (!kernel_.has_bias) return score;
      return op(Op::Add, {score, e.load(DType::F32, lanes_, float_at(bias, j), mask)});
    });
    largest = op(Op::Max, {peak, largest});
    Value* shift = e.CreateSelect(e.CreateFCmpOEQ(largest, number(-INFINITY)), number(0), largest);
    const auto weight = [&](Value* score) { return op(Op::Exp, {op(Op::Sub, {score, shift})}); };
    Value* added = update(Op::Add, 0, [&](Value* score, Value*, Value*) { return weight(score); });
    Value* fade = weight(e.splat(peak, lanes_));
    total = multiply_add(total, e.CreateExtractElement(fade, uint64_t{0}), added);
    peak = largest;
    return fade;
  }

  void add_values(Value* first, Value* count, const Values& fades) {
    const Values totals = addresses(FewQueries::Sums);
    const auto add = [&](Value* at, int vectors, Value* mask) {
      const auto start = [&](int k) { return e.CreateAdd(at, e.integer(int64_t{k} * lanes_)); };
      Values sums = e.loop(
          e.integer(0), count, 1, zeros(kernel_.tile * vectors), [&](Value* j, Values so_far) {
            Value* value = value_at(slot_of(e.CreateAdd(first, j)));
            Values weights;
            for (int i = 0; i < kernel_.tile; ++i)
              weights.push_back(e.splat(e.load(DType::F32, 1, score_at(i, j)), lanes_));
            for (int k = 0; k < vectors; ++k) {
              Value* right = features(value, start(k), mask);
              for (int i = 0; i < kernel_.tile; ++i)
                so_far[i * vectors + k] = multiply_add(weights[i], right, so_far[i * vectors + k]);
            }
            return so_far;
          });
      // All loads come before all stores, since a query may be done twice.
      const auto place = [&](int n) { return float_at(totals[n / vectors], start(n % vectors)); };
      for (int n = 0; n < length(sums); ++n)
        sums[n] =
            multiply_add(e.load(DType::F32, lanes_, place(n), mask), fades[n / vectors], sums[n]);
      for (int n = 0; n < length(sums); ++n) e.store(DType::F32, sums[n], place(n), mask);
      return Values();
    };
    const int64_t wide = int64_t{kAtOnce} * lanes_;
    Value* rest = e.CreateAnd(value_width_, e.integer(-wide));
    const auto nothing = [] { return Values(); };
    e.branch(
        e.CreateIsNotNull(rest),
        [&] {
          return e.loop(e.integer(0), rest, wide, {},
                        [&](Value* at, const Values&) { return add(at, kAtOnce, nullptr); });
        },
        nothing);
    e.branch(
        e.CreateICmpSLT(rest, value_width_),
        [&] {
          return e.vector_loop(
              rest, value_width_, lanes_, {},
              [&](Value* at, Value* mask, const Values&) { return add(at, 1, mask); });
        },
        nothing);
  }

  Emitter e;
  const AttentionKernel& kernel_;
  int lanes_;
  Value *stored_{}, *width_{}, *value_width_{}, *key_step_{}, *value_step_{}, *column_steps_{};
  Value *begin_{}, *end_{};  // The keys of this call.
  Value* scores_{};          // Of a block, for each query of a tile.
  Values columns_;           // The queries of the tile.
};

}  // namespace

void emit_kernel(llvm::Module& module, const Target& target, const AttentionKernel& kernel) {
  AttentionEmitter(module, target, kernel).run();
}

}  // namespace lazuli::cpu
