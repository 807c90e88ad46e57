// The micro-kernels from which every matmul and convolution of floats is made. A kernel does all
// tiles of a block, and either stores their sums or runs an epilogue on their registers.
#include <map>

#include "cpu/codegen/tile.h"

namespace lazuli::cpu {
namespace {

class FloatTile : TileEmitter {
 public:
  FloatTile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel)
      : TileEmitter(module, target, kernel.tile), block_(kernel) {}

  void run() {
    read_constants();
    // Tiles of two heights make up any even number of rows. An odd one has its last row done twice.
    Value* rows = LAZULI_TILE_NUMBER(rows);
    Value* pairs = e.CreateLShr(e.CreateAdd(rows, e.integer(1)), 1);
    Value* short_tiles = e.CreateURem(e.CreateShl(pairs, 1), e.integer(3));
    Value* tall_rows = e.CreateBinaryIntrinsic(llvm::Intrinsic::usub_sat, e.CreateShl(pairs, 1),
                                               e.CreateMul(short_tiles, e.integer(kShort)));
    const Values fetched = tiles(e.integer(0), tall_rows, kTall, {LAZULI_TILE_POINTER(prefetch)});
    tiles(tall_rows, rows, kShort, fetched);
    e.CreateRetVoid();
  }

 private:
  static constexpr int kTall = plan::kTileRows;
  static constexpr int kShort = 4;
  static_assert(kTall == 6, "run() counts the short tiles for these heights");

  struct Tile {
    Values rows;  // Their numbers in the block.
    Value* column;
    Values sums;
    // Each is emitted once, since no later pass would merge them.
    std::map<int, Value*> starts;                   // By access.
    std::map<std::pair<int, int>, Value*> offsets;  // By table and row.
  };
  struct Varies {
    bool by_row = false, by_column = false;
  };

  // Finds what each instruction varies with, and emits those that never do.
  void read_constants() {
    int64_t literals = 0;
    Tile nowhere{};
    for (const Instr& instr : block_.code) {
      Varies varies;
      if (instr.access >= 0) {
        const FusedMicroKernel::Operand& operand = block_.operands[instr.access];
        const bool everywhere = operand.is_sums || instr.kind == Instr::Store;
        varies = {everywhere || operand.row_table >= 0, everywhere || operand.along_columns};
      }
      for (const int operand : instr.operands) {
        if (operand < 0) continue;
        varies.by_row |= varies_[operand].by_row;
        varies.by_column |= varies_[operand].by_column;
      }
      const int i = length(varies_);
      varies_.push_back(varies);
      if (instr.kind == Instr::Literal) {
        constants_[{i, 0, 0}] =
            e.load(instr.dtype, 1, e.at(LAZULI_TILE_POINTER(literals), 8 * literals++));
      } else if (!varies.by_row && !varies.by_column) {
        value_of(i, nowhere, 0, 0, constants_);
      }
    }
  }

  // The carried value is the address to prefetch.
  Values tiles(Value* begin, Value* end, int height, const Values& initial) {
    const auto row_of_tiles = [&](Value* first, Values carried) {
      Values rows;
      Values a;
      for (int i = 0; i < height; ++i) {
        rows.push_back(e.CreateAdd(first, e.integer(i)));
        if (height == kShort || i + 1 == height)
          rows[i] = e.smaller(rows[i], e.CreateSub(LAZULI_TILE_NUMBER(rows), e.integer(1)));
        a.push_back(row_addresses(rows[i], 1)[0]);
      }
      carried.push_back(LAZULI_TILE_POINTER(b));
      carried = e.loop(e.integer(0), LAZULI_TILE_NUMBER(columns), int64_t{kernel_.vectors} * lanes_,
                       carried, [&](Value* column, const Values& state) {
                         Tile tile{rows, column};
                         tile.sums = multiply(a, state[1], first_sums(tile), state[0]);
                         Value* fetched = tile.sums.pop_back_val();
                         block_.code.empty() ? store_sums(tile) : finish(tile);
                         return Values{fetched, e.at(state[1], LAZULI_TILE_NUMBER(panel_step))};
                       });
      return Values{carried[0]};
    };
    return e.branch(
        e.CreateICmpSLT(begin, end),
        [&] { return e.loop(begin, end, height, initial, row_of_tiles); }, [&] { return initial; });
  }

  // One step: a column of a, by a row of b.
  void add_outer_product(Values& sums, const Values& a, Value* a_offset, Value* b) {
    const int vectors = kernel_.vectors;
    Values row;
    for (int64_t j = 0; j < vectors; ++j)
      row.push_back(load_b(e.at(b, j * lanes_ * size_of(kernel_.b_dtype)), nullptr));
    for (int i = 0; i < length(a); ++i) {
      Value* element = e.splat(e.load(kernel_.dtype, 1, e.at(a[i], a_offset)), lanes_);
      for (int j = 0; j < vectors; ++j)
        sums[i * vectors + j] = fma(element, row[j], sums[i * vectors + j]);
    }
  }

  // Returns the sums, and then the next address to prefetch.
  Values multiply(const Values& a, Value* panel, Values sums, Value* fetched) {
    const int count = length(a) * kernel_.vectors;
    // With 16 registers a step is so short that its own counting would fill the front end.
    const int64_t unrolled = e.target.registers < 32 && length(a) == kTall ? 4 : 1;
    Value* a_step = LAZULI_TILE_NUMBER(a_step);
    Value* b_step = LAZULI_TILE_NUMBER(b_step);
    const auto steps = [&](Value* depth, int64_t at_once, const Values& initial) {
      Value* ahead = e.CreateMul(LAZULI_TILE_NUMBER(prefetch_step), e.integer(at_once));
      return e.loop(e.CreateNeg(depth), e.integer(0), at_once, initial,
                    [&](Value* /*k*/, Values state) {
                      for (int64_t k = 0; k < at_once; ++k) {
                        add_outer_product(state, a, state[count + 1], state[count + 2]);
                        state[count + 1] = e.CreateAdd(state[count + 1], a_step);
                        state[count + 2] = e.at(state[count + 2], b_step);
                      }
                      e.prefetch(state[count]);
                      state[count] = e.at(state[count], ahead);
                      return state;
                    });
    };
    const auto steps_if_any = [&](Value* depth, int64_t at_once, const Values& state) {
      return e.branch(
          e.CreateIsNotNull(depth), [&] { return steps(depth, at_once, state); },
          [&] { return state; });
    };
    sums.push_back(fetched);
    return over_segments(sums, [&](Value* a_offset, Value* b_offset, Value* depth, Values state) {
      state.append({a_offset, e.at(panel, b_offset)});
      if (unrolled == 1) {
        state = steps(depth, 1, state);
      } else {
        // One prefetch has to cover what all the steps would fetch.
        Value* whole = e.CreateSelect(
            e.CreateICmpSLE(LAZULI_TILE_NUMBER(prefetch_step), e.integer(plan::kLine / unrolled)),
            e.CreateAnd(depth, e.integer(-unrolled)), e.integer(0));
        state = steps_if_any(e.CreateSub(depth, whole), 1, steps_if_any(whole, unrolled, state));
      }
      state.pop_back_n(2);
      return state;
    });
  }

  Value* address_of(const Instr& instr, Tile& tile, int row, int vector) {
    const FusedMicroKernel::Operand& operand = block_.operands[instr.access];
    const int64_t step = operand.along_columns ? size_of(instr.dtype) : 0;
    Value*& start = tile.starts[instr.access];
    if (start == nullptr) {
      start = e.word(LAZULI_TILE_POINTER(places), instr.access, e.getPtrTy());
      if (step > 0) start = e.at(start, e.CreateMul(tile.column, e.integer(step)));
    }
    if (operand.row_table < 0) return e.at(start, step * vector * lanes_);
    Value*& offset = tile.offsets[{operand.row_table, row}];
    if (offset == nullptr) {
      offset = e.word(e.CreateGEP(e.getInt64Ty(), LAZULI_TILE_POINTER(row_tables), tile.rows[row]),
                      operand.row_table * plan::kMaxBlockRows);
    }
    return e.at(e.at(start, offset), step * vector * lanes_);
  }

  Values addresses_of_sums(const Tile& tile) {
    Value* start = e.CreateGEP(e.type_of(kernel_.dtype), LAZULI_TILE_POINTER(c), tile.column);
    Value* step = LAZULI_TILE_NUMBER(sums_step);
    Values addresses;
    for (Value* row : tile.rows) {
      Value* first = e.at(start, e.CreateMul(row, step));
      for (int64_t j = 0; j < kernel_.vectors; ++j)
        addresses.push_back(e.at(first, j * e.target.vector_bytes));
    }
    return addresses;
  }

  Values first_sums(const Tile& tile) {
    const auto none = [&] { return zeros(length(tile.rows) * kernel_.vectors); };
    if (!block_.code.empty()) return none();
    const auto so_far = [&] {
      Values sums = addresses_of_sums(tile);
      for (Value*& sum : sums) sum = e.load(kernel_.dtype, lanes_, sum);
      return sums;
    };
    return e.branch(e.CreateIsNeg(LAZULI_TILE_NUMBER(accumulate)), so_far, none);
  }

  void store_sums(const Tile& tile) {
    const Values addresses = addresses_of_sums(tile);
    const auto added = [&] {
      Values sums = tile.sums;
      for (int i = 0; i < length(sums); ++i)
        sums[i] = emit_scalar(e, Op::Add, kernel_.dtype, kernel_.dtype,
                              {sums[i], e.load(kernel_.dtype, lanes_, addresses[i])});
      return sums;
    };
    const Values sums = e.branch(e.CreateICmpSGT(LAZULI_TILE_NUMBER(accumulate), e.integer(0)),
                                 added, [&] { return tile.sums; });
    for (int i = 0; i < length(sums); ++i) e.store(kernel_.dtype, sums[i], addresses[i]);
  }

  // By instruction, row and vector.
  using Known = std::map<std::array<int, 3>, Value*>;

  Value* value_of(int i, Tile& tile, int row, int vector, Known& known) {
    const Instr& instr = block_.code[i];
    Value*& value = known[{i, varies_[i].by_row ? row : 0, varies_[i].by_column ? vector : 0}];
    if (value != nullptr) return value;
    if (instr.kind == Instr::Constant) return value = e.constant(instr.dtype, instr.word);
    if (instr.kind == Instr::Load) {
      const FusedMicroKernel::Operand& operand = block_.operands[instr.access];
      return value = operand.is_sums ? tile.sums[row * kernel_.vectors + vector]
                                     : e.load(instr.dtype, operand.along_columns ? lanes_ : 1,
                                              address_of(instr, tile, row, vector));
    }
    Values operands;
    for (int k = 0; k < arity(instr.op); ++k)
      operands.push_back(value_of(instr.operands[k], tile, row, vector, known));
    const DType operand_type = block_.code[instr.operands[arity(instr.op) - 1]].dtype;
    return value = emit_scalar(e, instr.op, instr.dtype, operand_type, operands);
  }

  // All loads come before all stores: a result may replace an operand, and a row may be done twice.
  void finish(Tile& tile) {
    Known known = constants_;
    const auto stored = [&](const Instr& store, int row, int vector) {
      return value_of(store.operands[0], tile, row, vector, known);
    };
    for (int vector = 0; vector < kernel_.vectors; ++vector) {
      for (int row = 0; row < length(tile.rows); ++row) {
        for (const Instr& instr : block_.code) {
          if (instr.kind == Instr::Store) stored(instr, row, vector);
        }
      }
    }
    for (const Instr& instr : block_.code) {
      for (int row = 0; instr.kind == Instr::Store && row < length(tile.rows); ++row) {
        for (int vector = 0; vector < kernel_.vectors; ++vector) {
          e.store(instr.dtype, e.splat(stored(instr, row, vector), lanes_),
                  address_of(instr, tile, row, vector));
        }
      }
    }
  }

  const FusedMicroKernel& block_;
  std::vector<Varies> varies_;
  Known constants_;
};

}  // namespace

void emit_kernel(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel) {
  FloatTile(module, target, kernel).run();
}

}  // namespace lazuli::cpu
