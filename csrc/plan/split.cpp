#include "plan/split.h"

#include <cmath>

namespace lazuli::plan {
namespace {

// Handing work to another core costs a few cache misses each way, and the data it needs is in the
// wrong cache: with less than this for each thread, fewer threads are faster.
constexpr int64_t kCyclesWorthAThread = 4000;
// Threads that are held up, by a miss or by the system, can only be helped if tasks are left.
constexpr int64_t kTasksPerThread = 8;

// Rows are cut first, since whole rows stream best. Columns make up for rows that are too few, or
// that do not divide among the threads.
void cut_loop(Loop& loop, int64_t threads, int64_t cycles) {
  // Nearer to an even share than this many pieces bring it is not worth shorter rows.
  constexpr int64_t kMostPiecesToEvenOut = 4;
  loop.rows.parts = loop.columns.parts = 1;
  if (threads == 1) return;
  const int64_t affordable = cycles / (2 * kCyclesWorthAThread * threads);
  const int64_t wanted = threads * std::clamp<int64_t>(affordable, 1, kTasksPerThread);
  const int64_t row_units = ceil_div(loop.rows.size, loop.rows.unit);
  const bool enough_rows = row_units >= 4 * wanted || row_units % wanted == 0;
  const int64_t down = enough_rows ? wanted : row_units;
  const int64_t to_even_out =
      std::min(pieces_to_even_out(down % threads, threads), kMostPiecesToEvenOut);
  loop.rows.parts = down;
  loop.columns.parts = std::min(ceil_div(loop.columns.size, loop.columns.unit),
                                ceil_div(wanted, down) * to_even_out);
}

// Rows and panels are cut only as far as caches and an even share for each thread need it.
Gemm::Tasks cut_gemm(const Gemm& gemm, int64_t threads, int64_t team) {
  // Packing a panel from main memory costs about what multiplying 20 rows by it does.
  constexpr int64_t kRowsWorthPacking = 512;
  const auto [widest_group, rows_in_cache, favors_rows] = gemm.grain;
  const int64_t rows = gemm.rows.count;
  // Few rows cannot be shared out, but their kernel takes any number of columns.
  int64_t width = gemm.panel_columns;
  while (gemm.kernels.along_depth && team > 1 && width > gemm.kernels.lanes &&
         gemm.batches.count * ceil_div(gemm.columns, width) < kTasksPerThread * team / 2) {
    width /= 2;
  }
  const int64_t panels = ceil_div(gemm.columns, width);
  // Each thread that keeps to its rows would pack every panel for itself.
  const bool repacks = gemm.repack && gemm.repack->first_column == 0 && panels > 1;
  const bool by_rows = favors_rows && 2 * rows >= kEpilogueRows * std::max<int64_t>(threads, 2) &&
                       (!repacks || 2 * rows >= kRowsWorthPacking * threads);
  const int64_t tiles = ceil_div(rows, gemm.kernels.tile_rows);
  int64_t groups = ceil_div(panels, widest_group);
  const int64_t part_rows =
      std::max(rows_in_cache / 2, by_rows && !repacks ? 2 * kEpilogueRows : kRowsWorthPacking);
  int64_t parts = groups == 1 ? 1 : std::max<int64_t>(rows / part_rows, 1);
  if (by_rows) parts = std::min(round_up(parts, threads), tiles);
  // A block stays in cache for the other panels of its group, if there are any.
  const int64_t cached_rows =
      std::clamp<int64_t>(rows_in_cache / 8 / kEpilogueRows, 1, 4) * kEpilogueRows;
  const int64_t most_rows = by_rows ? 2 * kEpilogueRows : kMaxBlockRows;
  int64_t multiple = 1;
  if (!by_rows && threads > 1) {
    const int64_t others = parts * gemm.batches.count;
    groups = std::clamp(ceil_div(kTasksPerThread * threads, others), groups, panels);
    if (others * groups % threads != 0 || gemm.columns % (groups * width) != 0)
      multiple = std::min(threads, ceil_div(kTasksPerThread * threads, others * groups));
  }
  const int64_t blocks = ceil_div(ceil_div(tiles, parts) * gemm.kernels.tile_rows,
                                  groups < panels ? cached_rows : most_rows);
  return {parts,
          {gemm.columns, groups, width},
          std::clamp<int64_t>(tiles / parts, 1, round_up(blocks, multiple))};
}

// Returns the scratch memory that a task needs.
int64_t lay_out(Gemm& gemm) {
  Gemm::Tasks& tasks = gemm.tasks;
  if (tasks.groups.parts * gemm.batches.count == 1) {
    tasks.prefetched = gemm.prefetch.a_is_dense ? Gemm::Tasks::NextBlock : Gemm::Tasks::Nothing;
  } else {
    tasks.prefetched = gemm.prefetch.b_is_dense ? Gemm::Tasks::NextGroup : Gemm::Tasks::Nothing;
  }
  const Nest* epilogue = std::get_if<Nest>(&gemm.epilogue);
  const int64_t kept_rows =
      gemm.kernels.panels_at_once > 1 ? gemm.kernels.rows_at_once + kStrayRows : kMaxBlockRows;
  const bool keeps_sums = epilogue != nullptr && !gemm.partial;
  tasks.panels_at = tasks.staging_at =
      keeps_sums ? std::min(gemm.rows.count, kept_rows) * gemm.sums_row_bytes : 0;
  int64_t staging = epilogue != nullptr ? epilogue->scratch_bytes() : 0;
  if (gemm.repack) {
    const Packing& packing = gemm.repack->packing;
    tasks.staging_at +=
        round_up(ceil_div(packing.panels.parts, tasks.groups.parts) * packing.panel_bytes, kLine);
    staging = std::max(staging, packing.nest.scratch_bytes());
  }
  return tasks.staging_at + staging;
}

// Returns the tasks of it and of those that multiply them. `outer` are those around it.
int64_t cut_for(For& loop, int64_t threads, int64_t outer) {
  const Turns& turns = loop.turns;
  if (threads > 0) {
    const int64_t fewest = ceil_div(turns.span.size, turns.block);
    loop.parts = std::min(ceil_div(turns.span.size, turns.unit),
                          round_up(fewest, pieces_to_even_out(outer, threads)));
  }
  if (loop.inner_parallel() == nullptr) return outer * loop.parts;
  return cut_for(std::get<For>(loop.body[0].work), threads, outer * loop.parts);
}

class Splitter {
 public:
  Splitter(Plan& plan, int team) : plan_(plan), team_(team) {}

  // `taken` is the scratch memory of the Allocs around it.
  void visit(Node& node, int depth, int64_t taken) {
    const bool is_cut = node.cycles > 0;
    if (is_cut || node.launch < 0)
      node.threads = threads_for(static_cast<double>(node.cycles), team_);
    if (auto* loop = std::get_if<Loop>(&node.work)) {
      if (is_cut) cut_loop(*loop, node.threads, node.cycles);
      node.tasks = loop->rows.parts * loop->columns.parts;
      taken += std::max<int64_t>(loop->nest.scratch_bytes(),
                                 loop->window.empty() ? 0 : 8 * length(loop->nest.numbers));
    } else if (auto* gemm = std::get_if<Gemm>(&node.work)) {
      if (is_cut) gemm->tasks = cut_gemm(*gemm, node.threads, team_);
      const Gemm::Tasks& tasks = gemm->tasks;
      if (gemm->window.empty())
        node.tasks = tasks.parts * gemm->batches.count * tasks.groups.parts * tasks.blocks;
      taken += lay_out(*gemm);
    } else if (const auto* pack = std::get_if<Pack>(&node.work)) {
      node.tasks = pack->packing.batches.count * pack->packing.panels.parts;
      taken += pack->packing.nest.scratch_bytes();
    } else if (const auto* copy = std::get_if<Copy>(&node.work)) {
      node.tasks = copy->bytes.parts;
    } else if (auto* repeated = std::get_if<For>(&node.work)) {
      if (node.launch >= 0) node.tasks = cut_for(*repeated, is_cut ? node.threads : 0, 1);
      plan_.depth = std::max(plan_.depth, ++depth);
    } else if (const auto* alloc = std::get_if<Alloc>(&node.work)) {
      taken += alloc->bytes;
    }
    node.threads = static_cast<int32_t>(std::min<int64_t>(node.threads, node.tasks));
    node.calls = std::holds_alternative<Call>(node.work);
    for_each_body(node, [&](Seq& body) {
      for (Node& child : body) {
        visit(child, depth, taken);
        node.threads = std::max(node.threads, child.threads);
        node.calls |= child.calls;
      }
    });
    plan_.threads = std::max(plan_.threads, node.threads);
    plan_.scratch_bytes = std::max(plan_.scratch_bytes, taken);
  }

 private:
  Plan& plan_;
  int team_;
};

}  // namespace

int threads_for(double cycles, int threads) {
  return static_cast<int>(std::clamp<double>(std::ceil(cycles / kCyclesWorthAThread), 1, threads));
}

// With four tasks for each thread, at most a fifth of the time goes to waiting.
int64_t pieces_to_even_out(int64_t tasks, int64_t threads) {
  return tasks >= 4 * threads ? 1 : threads / std::gcd(tasks, threads);
}

void split(Plan& plan, int threads) {
  plan.threads = 1;
  plan.scratch_bytes = 0;
  for (Node& node : plan.body) Splitter(plan, threads).visit(node, 0, 0);
  // Threads' scratch memories stay two lines apart: processors fetch lines in pairs.
  plan.scratch_bytes = round_up(plan.scratch_bytes, 2 * kLine);
}

}  // namespace lazuli::plan
