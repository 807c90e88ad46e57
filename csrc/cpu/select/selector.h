// What the choices for each kind of statement share.
#pragma once

#include <cmath>

#include "cpu/select/select.h"

namespace lazuli::cpu {

// Handing work to another core costs a few cache misses each way, and the data it needs is in the
// wrong cache: with less than this for each thread, fewer threads are faster.
constexpr double kCyclesWorthAThread = 4000;
// Threads that are held up, by a miss or by the system, can only be helped if tasks are left.
constexpr int64_t kTasksPerThread = 8;

inline int threads_for(double cycles, const Target& target) {
  return static_cast<int>(
      std::clamp<double>(std::ceil(cycles / kCyclesWorthAThread), 1, target.threads));
}

// A core does two vector multiply-adds a cycle, and waits about three for each line of b.
inline double product_cycles(const loops::ProductSize& size, int b_element_bytes,
                             const Target& target) {
  const auto b_elements =
      static_cast<double>(size.batches * size.depth) * static_cast<double>(size.columns);
  const auto padded = static_cast<double>(size.batches * size.depth) *
                      static_cast<double>(round_up(size.columns, target.panel(size.dtype)));
  return std::max(b_elements * static_cast<double>(size.rows) / target.lanes(size.dtype) / 2,
                  3 * padded * b_element_bytes / plan::kLine);
}

struct Selector {
  const loops::Program& program;
  const Target& target;
  Selection& result;
  std::unordered_map<Words, int, HashWords> weights;  // Their numbers, by place and recipe.
  int64_t input_bytes = 0;
  int64_t transform_bytes = 0;  // Of the Winograd filters that are to be kept.

  [[nodiscard]] plan::Place place(const loops::Access& access) const;
  // The launch that is being made, and its note.
  plan::Launch& launch() { return result.plan.launches.back(); }
  Selection::Note& note() { return result.notes.back(); }
  void need_scratch(int64_t bytes) {
    // Threads' scratch memories stay two lines apart: processors fetch lines in pairs.
    result.plan.scratch_bytes =
        std::max(result.plan.scratch_bytes, round_up(bytes, 2 * plan::kLine));
  }
};

// jam.cpp. The nest keeps its axes, one of which may get shorter.
void jam(loops::Nest& nest, int vector_axis, const Target& target);

// chunked.cpp. How many channels of a Winograd filter a task transforms at a time, or 0 if the
// filter is transformed as a whole.
int64_t winograd_chunk(int tile, int64_t rows, int64_t channels, int64_t filters,
                       const Target& target);

plan::Product::Chunked select_chunked(Selector& s, const loops::Product& work,
                                      const plan::Product& p, int64_t channels);

// block.cpp. An epilogue's axes are rows, and then the columns.
bool fits_in_registers(const loops::Nest& epilogue);
// Makes kernels for panels of these numbers of columns.
plan::Blocks select_blocks(Selector& s, const loops::Nest& epilogue, TileKernel tile,
                           DimsRef widths);

// Orders a nest's axes for its kernel: the outer ones first, ending with the rows and the columns.
// `column` is the outer axis to make the columns, or -1 to choose one. Returns how many are outer.
int arrange_axes(loops::Nest& nest, int column);
// For a nest whose axes are arranged so.
plan::Loop select_loop(Selector& s, loops::Nest nest, int outer, int vector_axis);

// For a nest that copies the first of `batches` to kPanel, with the columns innermost.
plan::Packing select_packing(Selector& s, loops::Nest nest, const plan::Product& p,
                             plan::Axes batches, int64_t panel_bytes);

// merge.cpp. `statements` has the one of each launch.
void merge_products(Selector& s, std::span<const loops::Statement* const> statements);

// These fill in the launch and its note.
void select_sweep(Selector& s, const loops::Statement& statement);
void select_region(Selector& s, const loops::Region& region);
void select_product(Selector& s, const loops::Statement& statement);

}  // namespace lazuli::cpu
