// What the choices for each kind of statement share.
#pragma once

#include <cmath>

#include "cpu/select/select.h"
#include "loops/tuning.h"

namespace lazuli::cpu {

struct Selector {
  const ir::Graph& graph;
  const loops::Program& program;
  const Target& target;
  Selection& result;
  std::unordered_map<Words, int, HashWords> weights;  // Their numbers, by place and recipe.
  Words weight_readers;                               // How many statements read each.
  int64_t input_bytes = 0;
  int64_t transform_bytes = 0;  // Of the Winograd filters that are to be kept.

  // Of the statement at hand:
  std::vector<const loops::Scope*> fors;  // Around it.
  int64_t times = 1;                      // That the serial ones among those run it.
  bool is_unusual = false;                // It runs only for unusual data.
  plan::Seq hoisted;                      // What runs before the outermost of those.
  int64_t spare_bytes = 0;                // That has taken.

  [[nodiscard]] plan::Place place(const loops::Access& access) const;
  [[nodiscard]] bool in_task() const {
    return std::ranges::any_of(fors, [](const loops::Scope* f) { return f->turns.parallel; });
  }
  // Makes it the launch of the statement at hand, or one of them. In a task it has one thread.
  template <class Work>
  [[nodiscard]] plan::Node launch(Work&& work, double cycles) const {
    if (in_task()) return {std::forward<Work>(work), -1, 1};
    return launch_before(std::forward<Work>(work), cycles);
  }
  // For what runs before the Fors around it.
  template <class Work>
  [[nodiscard]] plan::Node launch_before(Work&& work, double cycles) const {
    return {std::forward<Work>(work), length(result.notes) - 1,
            static_cast<int64_t>(std::max(std::ceil(cycles), 1.0))};
  }
  Selection::Note& note() { return result.notes.back(); }
};

// jam.cpp. The nest keeps its axes, one of which may get shorter.
void jam(loops::Nest& nest, int vector_axis, const Target& target);

// winograd.cpp. Runs `gemm` on a filter that is transformed so many channels at a time.
plan::For in_chunks_of_channels(Selector& s, const loops::Gemm& work, plan::Gemm gemm,
                                int64_t channels);

// epilogue.cpp. An epilogue's axes are rows, and then the columns.
bool fits_in_registers(const loops::Nest& epilogue, ir::Coding coding);
// Gives `gemm` the epilogue, and micro-kernels that run it on the panels of so many columns.
void fuse_epilogue(Selector& s, const loops::Nest& epilogue, MicroKernel tile, int64_t columns,
                   plan::Gemm& gemm);

// loop.cpp. Orders a nest's axes for its kernel: the outer ones first, ending with the rows and the
// columns. `column` is the outer axis to make the columns, or -1 to choose one. Returns how many
// are outer.
int arrange_axes(loops::Nest& nest, int column);
// For a nest whose axes are arranged so.
plan::Nest select_nest(Selector& s, loops::Nest nest, int outer, int vector_axis,
                       bool whole_vectors = false);
// For one that copies, with its last axis for the columns.
plan::Nest select_copying(Selector& s, loops::Nest nest);
void add_literals(const loops::Nest& nest, Words& numbers);
// One task, which covers the window if there is one.
plan::Loop as_loop(plan::Nest nest, plan::Window window = {});

// These fill in the note of a launch.
plan::Node select_loop(Selector& s, const loops::Statement& statement);
plan::Node select_gemm(Selector& s, const loops::Statement& statement);
plan::Node select_encode(Selector& s, const loops::Statement& statement);
plan::Node select_attention(Selector& s, const loops::Statement& statement);

}  // namespace lazuli::cpu
