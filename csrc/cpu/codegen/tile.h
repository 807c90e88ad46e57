// What the tile kernels of floats and of small integers share.
#pragma once

#include <llvm/IR/IntrinsicsX86.h>

#include "cpu/codegen/byte_products.h"
#include "plan/calls.h"

#define LAZULI_TILE_NUMBER(field) e.word(e.argument(0), offsetof(plan::TileArguments, field) / 8)
#define LAZULI_TILE_POINTER(field) \
  e.word(e.argument(0), offsetof(plan::TileArguments, field) / 8, e.getPtrTy())

namespace lazuli::cpu {

// How far ahead a product of few rows asks for its weights: several times what main memory delivers
// to a core while one request is under way.
constexpr int64_t kStreamedAhead = 8192;
// So few rows wait for memory, and not for their products.
constexpr int kStreamingRows = 2;
// Narrow operands go by in words of this size.
constexpr int64_t kWordBytes = 4;

class TileEmitter {
 protected:
  using Value = Emitter::Value;
  using Values = Emitter::Values;

  TileEmitter(llvm::Module& module, const Target& target, const MicroKernel& kernel)
      : e(module, target, "p"),
        kernel_(kernel),
        lanes_(target.lanes(kernel.dtype)),
        row_bytes_(int64_t{target.panel_vectors()} * target.vector_bytes) {}

  // Covers the call's rows. `body` gets the first of some rows, and how many they are.
  void for_rows(int most, const auto& body) {
    e.loop(e.integer(0), LAZULI_TILE_NUMBER(rows), most, {}, [&](Value* first, const Values&) {
      e.for_count(e.smaller(e.CreateSub(LAZULI_TILE_NUMBER(rows), first), e.integer(most)), most,
                  [&](int rows) { body(first, rows); });
      return Values();
    });
  }

  Values row_addresses(Value* first, int rows) {
    Value* offsets = e.CreateGEP(e.getInt64Ty(), LAZULI_TILE_POINTER(row_offsets), first);
    Values addresses;
    for (int i = 0; i < rows; ++i) {
      addresses.push_back(e.at(LAZULI_TILE_POINTER(a), e.word(offsets, i)));
    }
    return addresses;
  }

  // `body` gets a segment's offset in a, its offset in b, and its length.
  Values over_segments(const Values& initial, const auto& body) {
    const auto number = [&](Value* pointer) { return e.CreatePtrToInt(pointer, e.getInt64Ty()); };
    return e.loop(number(LAZULI_TILE_POINTER(segments)), number(LAZULI_TILE_POINTER(segments_end)),
                  sizeof(plan::Segment), initial, [&](Value* address, const Values& carried) {
                    Value* segment = e.CreateIntToPtr(address, e.getPtrTy());
                    return body(e.word(segment, 0), e.word(segment, 1), e.word(segment, 2),
                                carried);
                  });
  }

  Value* fma(Value* a, Value* b, Value* c) {
    if (!kernel_.paired) return multiply_add(a, b, c);
    if (!is_float(kernel_.dtype)) return add_pairs_of_integers(e, a, b, c);
    llvm::Type* pairs = llvm::FixedVectorType::get(e.getBFloatTy(), 2 * lanes_);
    return e.CreateIntrinsic(llvm::Intrinsic::x86_avx512bf16_dpbf16ps_512,
                             {c, e.CreateBitCast(a, pairs), e.CreateBitCast(b, pairs)});
  }

  Value* load_b(Value* address, Value* mask) {
    return emit_convert(e, e.load(kernel_.b_dtype, lanes_, address, mask), kernel_.b_dtype,
                        kernel_.dtype);
  }

  // For so many rows of a packed panel. The processor's own prefetcher stops at each page.
  void stream_ahead(Value* panel, int64_t rows) {
    for (int64_t line = 0; line < rows * row_bytes_; line += plan::kLine)
      e.prefetch(e.at(panel, kStreamedAhead + line));
  }

  Values zeros(int count) {
    return Values(count, llvm::Constant::getNullValue(e.type_of(kernel_.dtype, lanes_)));
  }

  // For operands in groups, as ir/coding.h lays them out.
  struct GroupScale {
    Value *scale, *offset;
  };
  struct LeftHeader {
    Value *step, *sum;
  };

  GroupScale scale_of(Value* header) {
    llvm::Type* floats = e.type_of(DType::F32, lanes_);
    return {e.CreateBitCast(e.CreateShl(header, 16), floats),
            e.CreateBitCast(e.CreateAnd(header, 0xFFFF0000), floats)};
  }

  LeftHeader left_header(Value* group) {
    return {e.splat(e.load(DType::F32, 1, group), lanes_),
            e.splat(e.load(DType::F32, 1, e.at(group, sizeof(float))), lanes_)};
  }

  Value* multiply_add(Value* x, Value* y, Value* z) {
    return e.CreateIntrinsic(x->getType(), llvm::Intrinsic::fmuladd, {x, y, z});
  }

  // Adds what a group's integer sums stand for to the floats at `totals`.
  void add_group(Value* sums, LeftHeader left, GroupScale right, Value* totals) {
    Value* total = multiply_add(right.offset, left.sum, e.load(DType::F32, lanes_, totals));
    Value* scaled = e.CreateFMul(e.CreateSIToFP(sums, total->getType()), right.scale);
    e.store(DType::F32, multiply_add(scaled, left.step, total), totals);
  }

  Emitter e;
  const MicroKernel& kernel_;
  const int lanes_;
  const int64_t row_bytes_;
};

void emit_float_tile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel);
void emit_byte_tile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel);
void emit_group_tile(llvm::Module& module, const Target& target, const MicroKernel& kernel);
void emit_matrix_tile(llvm::Module& module, const Target& target, const MicroKernel& kernel);

}  // namespace lazuli::cpu
