// The micro-kernels from which most matmuls and convolutions are made. A kernel does all tiles of a
// block, and either stores their sums or runs an epilogue on their registers.
#pragma once

#include <map>

#include "cpu/codegen/tile.h"

namespace lazuli::cpu {

class PanelTile : protected TileEmitter {
 public:
  PanelTile(const PanelTile&) = delete;
  PanelTile& operator=(const PanelTile&) = delete;
  virtual ~PanelTile() = default;

 protected:
  static constexpr int kTall = plan::kTileRows;

  PanelTile(llvm::Module& module, const Target& target, const FusedMicroKernel& kernel);

  // How far a tile has come in a segment of the depth.
  struct Progress {
    Values sums;
    Value *fetched, *a_offset, *b;

    [[nodiscard]] Values values() const;
    static Progress of(Values values);
  };

  // Adds a segment to the sums of the rows at `a`.
  virtual Progress add_segment(const Values& a, Progress at, Value* depth) = 0;

  // A loop over the depth, `at_once` steps at a turn.
  Progress steps(const Progress& first, Value* depth, int64_t at_once,
                 llvm::function_ref<void(Progress&)> turn);

  // These cover the call's rows. The second may do its last row several times.
  void cover_by_tall_tiles();
  void cover_by_tiles(int height);

  [[nodiscard]] bool has_epilogue() const { return !block_.code.empty(); }

 private:
  struct Tile {
    Values rows;  // Their numbers in the block.
    Value* column;
    Values sums;
    Value* last_mask = nullptr;
    // Each is emitted once, since no later pass would merge them.
    std::map<int, Value*> starts;                   // By access.
    std::map<std::pair<int, int>, Value*> offsets;  // By table and row.
  };
  struct Varies {
    bool by_row = false, by_column = false;
  };
  // By instruction, row and vector.
  using Known = std::map<std::array<int, 3>, Value*>;

  void read_constants();
  Value* tiles(Value* begin, Value* end, int height, int sure_rows, Value* fetched);
  Values addresses_of_sums(const Tile& tile);
  Values first_sums(const Tile& tile);
  void store_sums(const Tile& tile);
  Value* address_of(const Instr& instr, Tile& tile, int row, int vector);
  void fetch_operands(Tile tile);
  [[nodiscard]] Value* mask_of(const Tile& tile, int vector) const;
  Value* value_of(int i, Tile& tile, int row, int vector, Known& known);
  void finish(Tile& tile);

  const FusedMicroKernel& block_;
  std::vector<Varies> varies_;
  Known constants_;
};

}  // namespace lazuli::cpu
