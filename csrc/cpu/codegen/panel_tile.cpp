#include "cpu/codegen/panel_tile.h"

namespace lazuli::cpu {

using llvm::Value;
using Values = Emitter::Values;

PanelTile::PanelTile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel)
    : TileEmitter(module, target, kernel.tile), block_(kernel) {
  read_constants();
}

Values PanelTile::Progress::values() const {
  Values all = sums;
  all.append({fetched, a_offset, b});
  return all;
}

PanelTile::Progress PanelTile::Progress::of(Values values) {
  Value* b = values.pop_back_val();
  Value* a_offset = values.pop_back_val();
  Value* fetched = values.pop_back_val();
  return {std::move(values), fetched, a_offset, b};
}

PanelTile::Progress PanelTile::steps(const Progress& first, Value* depth, int64_t at_once,
                                     llvm::function_ref<void(Progress&)> turn) {
  return Progress::of(e.loop(e.CreateNeg(depth), e.integer(0), at_once, first.values(),
                             [&](Value* /*k*/, const Values& now) {
                               Progress at = Progress::of(now);
                               turn(at);
                               return at.values();
                             }));
}

// Tiles of two heights make up any even number of rows. An odd one has its last row done twice.
void PanelTile::cover_by_tall_tiles() {
  constexpr int kShort = 4;
  static_assert(kTall == 6, "the short tiles are counted for these heights");
  Value* rows = LAZULI_TILE_NUMBER(rows);
  Value* pairs = e.CreateLShr(e.CreateAdd(rows, e.integer(1)), 1);
  Value* short_tiles = e.CreateURem(e.CreateShl(pairs, 1), e.integer(3));
  Value* tall_rows = e.CreateBinaryIntrinsic(llvm::Intrinsic::usub_sat, e.CreateShl(pairs, 1),
                                             e.CreateMul(short_tiles, e.integer(kShort)));
  Value* fetched = tiles(e.integer(0), tall_rows, kTall, kTall - 1, LAZULI_TILE_POINTER(prefetch));
  tiles(tall_rows, rows, kShort, 1, fetched);
}

void PanelTile::cover_by_tiles(int height) {
  tiles(e.integer(0), LAZULI_TILE_NUMBER(rows), height, 1, LAZULI_TILE_POINTER(prefetch));
}

// Finds what each instruction varies with, and emits those that never do.
void PanelTile::read_constants() {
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

// The first `sure_rows` of each tile are inside the block. Returns the next address to prefetch.
Value* PanelTile::tiles(Value* begin, Value* end, int height, int sure_rows, Value* fetched) {
  const auto row_of_tiles = [&](Value* first, const Values& carried) {
    Values rows;
    Values a;
    for (int i = 0; i < height; ++i) {
      rows.push_back(e.CreateAdd(first, e.integer(i)));
      if (i >= sure_rows)
        rows[i] = e.smaller(rows[i], e.CreateSub(LAZULI_TILE_NUMBER(rows), e.integer(1)));
      a.push_back(row_addresses(rows[i], 1)[0]);
    }
    const auto one_tile = [&](Value* column, const Values& state) {
      Value* panel = state[1];
      Tile tile{rows, column};
      if (kernel_.coding != ir::Coding::None) fetch_operands(tile);
      Values sums = first_sums(tile);
      sums.push_back(state[0]);
      tile.sums = over_segments(sums, [&](Value* a_offset, Value* b, Value* depth, Values now) {
        now.append({a_offset, e.at(panel, b)});
        now = add_segment(a, Progress::of(now), depth).values();
        now.pop_back_n(2);
        return now;
      });
      Value* next_fetched = tile.sums.pop_back_val();
      has_epilogue() ? finish(tile) : store_sums(tile);
      return Values{next_fetched, e.at(panel, LAZULI_TILE_NUMBER(panel_step))};
    };
    return Values{e.loop(e.integer(0), LAZULI_TILE_NUMBER(columns),
                         int64_t{kernel_.vectors} * lanes_, {carried[0], LAZULI_TILE_POINTER(b)},
                         one_tile)[0]};
  };
  return e.branch(
      e.CreateICmpSLT(begin, end),
      [&] { return e.loop(begin, end, height, {fetched}, row_of_tiles); },
      [&] { return Values{fetched}; })[0];
}

Values PanelTile::addresses_of_sums(const Tile& tile) {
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

Values PanelTile::first_sums(const Tile& tile) {
  const auto none = [&] { return zeros(length(tile.rows) * kernel_.vectors); };
  if (has_epilogue()) return none();
  const auto so_far = [&] {
    Values sums = addresses_of_sums(tile);
    for (Value*& sum : sums) sum = e.load(kernel_.dtype, lanes_, sum);
    return sums;
  };
  return e.branch(e.CreateIsNeg(LAZULI_TILE_NUMBER(accumulate)), so_far, none);
}

void PanelTile::store_sums(const Tile& tile) {
  const Values addresses = addresses_of_sums(tile);
  const auto added = [&] {
    Values sums = tile.sums;
    for (int i = 0; i < length(sums); ++i)
      sums[i] = emit_scalar(e, Op::Add, kernel_.dtype, kernel_.dtype,
                            {sums[i], e.load(kernel_.dtype, lanes_, addresses[i])});
    return sums;
  };
  const Values sums = e.branch(e.CreateICmpSGT(LAZULI_TILE_NUMBER(accumulate), e.integer(0)), added,
                               [&] { return tile.sums; });
  for (int i = 0; i < length(sums); ++i) e.store(kernel_.dtype, sums[i], addresses[i]);
}

Value* PanelTile::address_of(const Instr& instr, Tile& tile, int row, int vector) {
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

// Sums of bytes take too little time to hide a miss, as of a residual. So this asks for what the
// tile below will need.
void PanelTile::fetch_operands(Tile tile) {
  for (Value*& row : tile.rows) {
    row = e.smaller(e.CreateAdd(row, e.integer(length(tile.rows))),
                    e.CreateSub(LAZULI_TILE_NUMBER(rows), e.integer(1)));
  }
  for (const Instr& instr : block_.code) {
    if (instr.access < 0 || size_of(instr.dtype) < kWordBytes) continue;
    const FusedMicroKernel::Operand& operand = block_.operands[instr.access];
    if (operand.row_table < 0 || !operand.along_columns) continue;
    for (int row = 0; row < length(tile.rows); ++row) {
      for (int64_t at = 0; at < int64_t{kernel_.vectors} * e.target.vector_bytes; at += plan::kLine)
        e.prefetch(e.at(address_of(instr, tile, row, 0), at));
    }
  }
}

Value* PanelTile::mask_of(const Tile& tile, int vector) const {
  return vector + 1 == kernel_.vectors ? tile.last_mask : nullptr;
}

Value* PanelTile::value_of(int i, Tile& tile, int row, int vector, Known& known) {
  const Instr& instr = block_.code[i];
  Value*& value = known[{i, varies_[i].by_row ? row : 0, varies_[i].by_column ? vector : 0}];
  if (value != nullptr) return value;
  if (instr.kind == Instr::Constant) return value = e.constant(instr.dtype, instr.word);
  if (instr.kind == Instr::Load) {
    const FusedMicroKernel::Operand& operand = block_.operands[instr.access];
    if (operand.is_sums) return value = tile.sums[row * kernel_.vectors + vector];
    return value = e.load(instr.dtype, operand.along_columns ? lanes_ : 1,
                          address_of(instr, tile, row, vector), mask_of(tile, vector));
  }
  Values operands;
  for (int k = 0; k < arity(instr.op); ++k)
    operands.push_back(value_of(instr.operands[k], tile, row, vector, known));
  const DType operand_type = block_.code[instr.operands[arity(instr.op) - 1]].dtype;
  return value = emit_scalar(e, instr.op, instr.dtype, operand_type, operands);
}

// All loads of some columns come before their stores: a result may replace an operand, and a row
// may be done twice. They are a cache line's, so that few values wait in registers.
void PanelTile::finish(Tile& tile) {
  if (block_.masks_last) {
    Value* last = e.CreateAdd(tile.column, e.integer(int64_t{kernel_.vectors - 1} * lanes_));
    tile.last_mask = e.first_lanes(e.CreateSub(LAZULI_TILE_NUMBER(columns), last), lanes_);
  }
  Known known = constants_;
  const int at_once = static_cast<int>(plan::kLine / e.target.vector_bytes);
  for (int first = 0; first < kernel_.vectors; first += at_once) {
    const auto for_each_result = [&](const auto& visit) {
      for (int row = 0; row < length(tile.rows); ++row) {
        for (int vector = first; vector < std::min(first + at_once, kernel_.vectors); ++vector) {
          for (const Instr& instr : block_.code) {
            if (instr.kind != Instr::Store) continue;
            visit(instr, value_of(instr.operands[0], tile, row, vector, known), row, vector);
          }
        }
      }
    };
    for_each_result([](auto&&...) {});
    for_each_result([&](const Instr& store, Value* value, int row, int vector) {
      e.store(store.dtype, e.splat(value, lanes_), address_of(store, tile, row, vector),
              mask_of(tile, vector));
    });
  }
}

}  // namespace lazuli::cpu
