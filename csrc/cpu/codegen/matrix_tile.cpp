// The tiles of a processor with matrix registers (Intel's AMX). Such a register holds up to 16 rows
// of 16 words, and a packed panel already lies as its products want their right operand.
#include <llvm/IR/IntrinsicsX86.h>

#include "cpu/codegen/tile.h"

namespace lazuli::cpu {
namespace {

namespace intrinsic = llvm::Intrinsic;
using ir::Coding;

constexpr int64_t kSide = Target::kMatrixSide;
constexpr int64_t kRowBytes = kSide * kWordBytes;
// Of the eight registers, four hold a square of sums, and two each operand.
constexpr int kSums = 0;
constexpr int kLeft = 4;
constexpr int kRight = 6;

class MatrixTile : TileEmitter {
 public:
  MatrixTile(llvm::Module& module, const Target& target, const MicroKernel& kernel)
      : TileEmitter(module, target, kernel),
        rows_(LAZULI_TILE_NUMBER(rows)),
        row_step_(LAZULI_TILE_NUMBER(row_step)),
        words_(LAZULI_TILE_NUMBER(matrix_words)),
        left_words_(times(words_, left_words_per_word(kernel.coding))),
        a_(row_addresses(e.integer(0), 1)[0]) {}

  void run() {
    configure();
    e.for_count(e.CreateUDiv(e.CreateAdd(rows_, e.integer(kSide - 1)), e.integer(kSide)), 2,
                [&](int high) {
                  Value* fetched = LAZULI_TILE_POINTER(prefetch);
                  for (int first = 0; first < kernel_.vectors; first += 2) {
                    square_ = {first, std::min(kernel_.vectors - first, 2), high};
                    fetched = has_groups(kernel_.coding) ? sum_groups(fetched) : sum(fetched);
                  }
                });
    call(intrinsic::x86_tilerelease, {});
    e.CreateRetVoid();
  }

 private:
  // The registers of sums that are being filled: from which vector of the panel, and how many.
  struct Square {
    int first, wide, high;
  };

  void call(intrinsic::ID id, const Values& operands) { e.CreateIntrinsic(id, operands); }
  Value* times(Value* x, int64_t factor) { return e.CreateMul(x, e.integer(factor)); }
  Value* named(int number) { return e.getInt8(number); }

  Value* buffer(int64_t rows) {
    return e.stack_slot(llvm::ArrayType::get(e.type_of(DType::I32, kSide), rows));
  }

  // The layout is that of ldtilecfg: a palette, each register's bytes in a row, and its rows.
  void configure() {
    constexpr int64_t kBytesAt = 16;
    constexpr int64_t kRowsAt = 48;
    Value* shapes = buffer(1);
    e.CreateStore(llvm::Constant::getNullValue(e.type_of(DType::I32, kSide)), shapes);
    e.CreateStore(e.getInt8(1), shapes);
    const auto set = [&](int64_t number, Value* rows, Value* bytes) {
      bytes = e.CreateSelect(e.CreateIsNull(rows), rows, bytes);
      e.CreateStore(e.CreateTrunc(bytes, e.getInt16Ty()), e.at(shapes, kBytesAt + 2 * number));
      e.CreateStore(e.CreateTrunc(rows, e.getInt8Ty()), e.at(shapes, kRowsAt + number));
    };
    Value* upper = e.smaller(rows_, e.integer(kSide));
    for (int i = 0; i < 2; ++i) {
      Value* rows = i == 0 ? upper : e.CreateSub(rows_, upper);
      for (int j = 0; j < 2; ++j) set(kSums + 2 * i + j, rows, e.integer(kRowBytes));
      set(kLeft + i, rows, times(left_words_, kWordBytes));
      set(kRight + i, left_words_, e.integer(kRowBytes));
    }
    call(intrinsic::x86_ldtilecfg, {shapes});
  }

  void clear_sums() {
    for (int i = 0; i < square_.high; ++i) {
      for (int j = 0; j < square_.wide; ++j)
        call(intrinsic::x86_tilezero, {named(kSums + 2 * i + j)});
    }
  }

  void move_sums(intrinsic::ID direction, Value* memory, int64_t row_bytes) {
    for (int i = 0; i < square_.high; ++i) {
      for (int j = 0; j < square_.wide; ++j) {
        call(direction,
             {named(kSums + 2 * i + j), e.at(memory, i * kSide * row_bytes + j * kRowBytes),
              e.integer(row_bytes)});
      }
    }
  }

  Value* in_square(Value* panel) { return e.at(panel, square_.first * kRowBytes); }

  // Spreads the words of one step into twice as many rows of bytes.
  Value* from_nibbles(Value* b) {
    Value* bytes = buffer(2 * kSide);
    e.loop(e.integer(0), words_, 1, {}, [&](Value* k, const Values&) {
      for (int j = 0; j < square_.wide; ++j) {
        Value* codes =
            e.load(DType::I32, lanes_, e.at(e.at(b, times(k, row_bytes_)), j * kRowBytes));
        for (int64_t half = 0; half < 2; ++half) {
          e.store(DType::I32, e.CreateAnd(e.CreateLShr(codes, 4 * half), 0x0F0F0F0F),
                  e.at(e.at(bytes, times(k, 4 * kRowBytes)), (2 * half + j) * kRowBytes));
        }
      }
      return Values();
    });
    return bytes;
  }

  [[nodiscard]] intrinsic::ID product() const {
    if (kernel_.paired) return intrinsic::x86_tdpbf16ps;
    return kernel_.coding == Coding::UnsignedBytes ? intrinsic::x86_tdpbusd
                                                   : intrinsic::x86_tdpbssd;
  }

  // Adds `steps` words of the panel at `b`. Returns how far the prefetch has come.
  Value* multiply(Value* a, Value* b, Value* steps, Value* fetched) {
    constexpr int64_t kFetches = 8;  // With two squares, a line for each word.
    const bool has_nibbles = kernel_.coding == Coding::NibbleGroups;
    Value* fetch_step = e.CreateUDiv(e.CreateMul(LAZULI_TILE_NUMBER(prefetch_step), words_),
                                     e.integer(kFetches * ceil_div(kernel_.vectors, 2)));
    const auto step = [&](Value* /*i*/, Values at) {
      Value* right = has_nibbles ? from_nibbles(at[1]) : at[1];
      for (int i = 0; i < square_.high; ++i) {
        call(intrinsic::x86_tileloadd64,
             {named(kLeft + i), e.at(at[0], times(row_step_, i * kSide)), row_step_});
        for (int j = 0; j < square_.wide; ++j) {
          if (i == 0) {
            call(intrinsic::x86_tileloadd64, {named(kRight + j), e.at(right, j * kRowBytes),
                                              e.integer(has_nibbles ? 2 * kRowBytes : row_bytes_)});
          }
          call(product(), {named(kSums + 2 * i + j), named(kLeft + i), named(kRight + j)});
        }
      }
      for (int64_t i = 0; i < kFetches; ++i) {
        e.prefetch(at[2]);
        at[2] = e.at(at[2], fetch_step);
      }
      return Values{e.at(at[0], times(left_words_, kWordBytes)),
                    e.at(at[1], times(words_, row_bytes_)), at[2]};
    };
    return e.loop(e.integer(0), steps, 1, {a, b, fetched}, step)[2];
  }

  Value* sum(Value* fetched) {
    Value* c = in_square(LAZULI_TILE_POINTER(c));
    e.branch(
        e.CreateIsNull(LAZULI_TILE_NUMBER(accumulate)),
        [&] {
          clear_sums();
          return Values();
        },
        [&] {
          move_sums(intrinsic::x86_tileloadd64, c, row_bytes_);
          return Values();
        });
    const auto segment = [&](Value* a_offset, Value* b_offset, Value* depth, const Values& fetch) {
      return Values{multiply(e.at(a_, a_offset), e.at(in_square(LAZULI_TILE_POINTER(b)), b_offset),
                             e.CreateUDiv(depth, words_), fetch[0])};
    };
    fetched = over_segments({fetched}, segment)[0];
    move_sums(intrinsic::x86_tilestored64, c, row_bytes_);
    return fetched;
  }

  // The vector units scale one group's sums while the matrix unit makes those of the next.
  Value* sum_groups(Value* fetched) {
    // A group is one block here, whose multiplier is 1.
    constexpr int64_t kHeaderBytes = (ir::LeftGroup::kHeaderWords + 2) * kWordBytes;
    Value* sums = buffer(4 * kSide);
    Value* a_step = LAZULI_TILE_NUMBER(a_step);
    Value* codes = e.CreateUDiv(e.CreateSub(a_step, e.integer(kHeaderBytes)),
                                e.integer(left_words_per_word(kernel_.coding) * kWordBytes));
    Value* steps = e.CreateUDiv(codes, words_);
    Value* group_words = e.CreateAdd(codes, e.integer(1));
    e.branch(
        e.CreateIsNull(LAZULI_TILE_NUMBER(accumulate)),
        [&] {
          clear_sums();
          move_sums(intrinsic::x86_tilestored64, in_square(LAZULI_TILE_POINTER(c)), row_bytes_);
          return Values();
        },
        [] { return Values(); });
    const auto start = [&](Value* a, Value* b, Value* fetch) {
      clear_sums();
      return multiply(e.at(a, kHeaderBytes), e.at(b, row_bytes_), steps, fetch);
    };
    const auto segment = [&](Value* a_offset, Value* b_offset, Value* depth, const Values& fetch) {
      Value* groups = e.CreateUDiv(depth, group_words);
      Values first{e.at(a_, a_offset), e.at(in_square(LAZULI_TILE_POINTER(b)), b_offset)};
      first.push_back(start(first[0], first[1], fetch[0]));
      const auto group = [&](Value* i, const Values& at) {
        move_sums(intrinsic::x86_tilestored64, sums, 2 * kRowBytes);
        Values next{e.at(at[0], a_step), e.at(at[1], times(group_words, row_bytes_))};
        next.append(e.branch(
            e.CreateICmpSLT(e.CreateAdd(i, e.integer(1)), groups),
            [&] { return Values{start(next[0], next[1], at[2])}; }, [&] { return Values{at[2]}; }));
        add_scaled(sums, at[0], at[1]);
        return next;
      };
      return Values{e.loop(e.integer(0), groups, 1, first, group)[2]};
    };
    return over_segments({fetched}, segment)[0];
  }

  void add_scaled(Value* sums, Value* a, Value* b) {
    Small<GroupScale, 2> scales;
    for (int j = 0; j < square_.wide; ++j)
      scales.push_back(scale_of(e.load(DType::I32, lanes_, e.at(b, j * kRowBytes))));
    const Values first{sums, a, in_square(LAZULI_TILE_POINTER(c))};
    e.loop(e.integer(0), rows_, 1, first, [&](Value* /*row*/, const Values& at) {
      const LeftHeader left = left_header(at[1]);
      for (int j = 0; j < square_.wide; ++j) {
        add_group(e.load(DType::I32, lanes_, e.at(at[0], j * kRowBytes)), left, scales[j],
                  e.at(at[2], j * kRowBytes));
      }
      return Values{e.at(at[0], 2 * kRowBytes), e.at(at[1], row_step_), e.at(at[2], row_bytes_)};
    });
  }

  Value* const rows_;
  Value* const row_step_;
  Value* const words_;  // Of the right operand, in one instruction.
  Value* const left_words_;
  Value* const a_;
  Square square_{};
};

}  // namespace

void emit_matrix_tile(llvm::Module& module, const Target& target, const MicroKernel& kernel) {
  MatrixTile(module, target, kernel).run();
}

}  // namespace lazuli::cpu
