// The rules of a plan: what the executor takes for granted.
#include "base/error.h"
#include "plan/plan.h"

namespace lazuli::plan {
namespace {

// One for each node, which knows what is around it.
struct Verifier {
  const Plan& plan;
  int32_t launch = -1;  // That it is, or is inside.
  bool in_task = false;
  int depth = 0;

  void operator()(const Seq& nodes) const {
    for (const Node& node : nodes) {
      const auto* loop = std::get_if<For>(&node.work);
      bool is_work = true;
      for_each_body(node, [&](const Seq&) { is_work = loop != nullptr && loop->turns.parallel; });
      require((node.launch >= 0) == (is_work && !in_task) && node.launch < length(plan.names),
              "launches have names");
      require(node.threads >= 1 && node.tasks >= 1, "it has a thread and a task");
      std::visit(Verifier{plan, std::max(launch, node.launch), in_task, depth}, node.work);
    }
  }

  void operator()(const Par& par) const {
    require(par.body.size() <= kMaxPar, "few nodes share a barrier");
    (*this)(par.body);
  }

  void operator()(const For& loop) const {
    const auto& [span, block, unit, stride, parallel] = loop.turns;
    check(span);
    require(unit > 0 && block % unit == 0 && block > 0 && stride > 0, "blocks are whole units");
    if (parallel) {
      check(Cut{span.size, loop.parts, unit}, span.end.offset);
      require(span.begin == Place() && span.end.moves.empty() && !loop.hull && stride == 1 &&
                  loop.parts * block >= span.size,
              "tasks are known beforehand");
    }
    if (loop.hull) {
      for (const Place* place : {&loop.hull->begins, &loop.hull->ends, &loop.hull->count})
        check(*place);
    }
    Verifier{plan, launch, in_task || parallel, depth + 1}(loop.body);
  }

  void operator()(const If& choice) const {
    check(choice.flags, choice.bytes);
    (*this)(choice.body);
    (*this)(choice.otherwise);
  }

  void operator()(const Alloc& alloc) const {
    require(in_task && alloc.zeroed_bytes <= alloc.bytes, "scratch memory is a task's");
    (*this)(alloc.body);
  }

  void operator()(const Loop& loop) const {
    check(loop.nest);
    check(loop.rows, loop.nest.rows());
    check(loop.columns, loop.nest.columns());
    check(loop.window, loop.rows.size, loop.columns.size);
  }

  void operator()(const Gemm& gemm) const {
    const Gemm::MicroKernels& kernels = gemm.kernels;
    check(gemm.a);
    check(gemm.b);
    check(gemm.depth);
    check(gemm.window, gemm.rows.count, gemm.columns);
    require(kernels.tile_rows == kTileRows || (kernels.tile_rows > 0 && kernels.matrix_words > 0),
            "only matrices have another height");
    require(kernels.rows_at_once >= 0 && kernels.panels_at_once > 0, "calls go forwards");
    for (const int64_t width : {std::min(gemm.columns, gemm.panel_columns),
                                (gemm.columns - 1) % gemm.panel_columns + 1}) {
      const int64_t vectors = kernels.along_depth ? 1 : ceil_div(width, kernels.lanes);
      require(vectors <= length(kernels.by_vectors), "a kernel for each width");
      check_kernel(kernels.by_vectors[vectors - 1]);
    }
    if (gemm.repack) {
      check(gemm.repack->packing);
      check(gemm.repack->depth);
    }
    const auto* fused = std::get_if<Gemm::InRegisters>(&gemm.epilogue);
    require((fused == nullptr && kernels.panels_at_once == 1) ||
                (!kernels.along_depth && !gemm.partial && gemm.depth.chunks.size() == 1 &&
                 (!gemm.repack || gemm.repack->depth.chunks.size() == 1)),
            "only whole sums stay in registers, or go by several panels");
    const int64_t all_rows = gemm.batches.count * gemm.rows.count;
    if (fused == nullptr) {
      const Nest& epilogue = std::get<Nest>(gemm.epilogue);
      check(epilogue);
      require(epilogue.rows() == all_rows && epilogue.columns() == gemm.columns,
              "the epilogue covers the sums");
    } else {
      require(fused->places.size() <= kMaxFusedPlaces && fused->rows.size() <= kMaxRowTables &&
                  fused->column_steps.size() == fused->places.size(),
              "an epilogue in registers has few places");
      for (const Place& place : fused->places) check(place);
      for (const Axes& rows : fused->rows) require(rows.count == all_rows, "tables cover the rows");
    }
    require(gemm.window.empty() ? !gemm.partial : gemm.depth.segments.size() == 1 && !gemm.repack,
            "a window has one segment");
    if (!gemm.window.empty()) return;
    const int64_t tiles = ceil_div(gemm.rows.count, kernels.tile_rows);
    const int64_t blocks = gemm.tasks.parts * gemm.tasks.blocks;
    check(gemm.tasks.groups, gemm.columns);
    require(blocks >= 1 && blocks <= tiles, "no block is empty");
    require(std::min(gemm.rows.count, ceil_div(tiles, blocks) * kernels.tile_rows) <= kMaxBlockRows,
            "a block's sums fit");
  }

  void operator()(const Pack& pack) const {
    check(pack.packing);
    check(pack.to);
    const bool is_weight = pack.to.base == Place::Packed;
    require(pack.to.offset + pack.packing.bytes() <=
                (is_weight ? plan.weights[pack.to.index].spare_bytes : plan.spare_bytes),
            "spare memory suffices");
  }

  void operator()(const Copy& copy) const {
    check(copy.from, copy.bytes.size);
    check(copy.to, copy.bytes.size);
    check(copy.bytes, copy.bytes.size);
  }

  void operator()(const Call& call) const {
    require(!in_task, "no task fails");
    for (const Place& place : call.operands) check(place);
    for (const Place& place : call.results) check(place);
  }

  void operator()(const Check& failure) const {
    require(!in_task, "no task fails");
    check(failure.failed, 1);
  }

  void require(bool holds, const char* rule) const {
    if (!holds)
      internal_error(launch < 0 ? "a plan" : plan.names[launch], " breaks the rule: ", rule);
  }

  void check(const Place& place, int64_t bytes = 0) const {
    const int32_t count = place.base == Place::Input    ? plan.inputs
                          : place.base == Place::Output ? plan.outputs
                          : place.base == Place::Packed ? length(plan.weights)
                                                        : 1;
    require(place.index >= 0 && place.index < count, "inputs, outputs and weights exist");
    require(place.base != Place::Arena || !place.moves.empty() ||
                (place.offset >= 0 && place.offset + bytes <= plan.arena_bytes),
            "places lie in the arena");
    for (const Place::Move& move : place.moves)
      require(move.counter > position_at(depth), "counters are of the Fors around");
  }

  void check(const Span& span) const {
    check(span.begin);
    check(span.end);
  }

  void check(const Window& window, int64_t rows, int64_t columns) const {
    require(window.empty() || (in_task && window.size() == 3 && window[0].size <= rows &&
                               window[1].size <= columns),
            "a window lies inside its leaf");
    for (const Span& span : window) check(span);
  }

  void check_kernel(int32_t kernel) const {
    require(kernel >= 0 && kernel < plan.kernels, "kernels exist");
  }

  void check(const Packing& packing) const {
    check(packing.nest);
    check(packing.panels, packing.nest.columns());
  }

  void check(const Nest& nest) const {
    const int count = length(nest.places);
    check_kernel(nest.kernel);
    require(nest.extents.size() >= 2 && product(nest.extents) > 0 && nest.rows_per_call > 0,
            "a nest has rows and columns");
    require(count <= kMaxPlaces && nest.strides.size() == count * nest.extents.size(),
            "a stride for each axis and place");
    for (int i = 0; i < count; ++i) {
      int64_t last = 0;
      for (int axis = 0; axis < length(nest.extents); ++axis) {
        last += (nest.extents[axis] - 1) * std::max<int64_t>(nest.strides[axis * count + i], 0);
      }
      check(nest.places[i], last + 1);
    }
    for (const Nest::Staged& staged : nest.staged) {
      check_kernel(staged.kernel);
      require(staged.place >= 0 && staged.place < count, "places exist");
    }
    for (const int32_t place : nest.streamed) require(place >= 0 && place < count, "places exist");
  }

  void check(const Cut& cut, int64_t size) const {
    require(cut.size == size && cut.unit > 0 && cut.parts > 0 &&
                (cut.parts == 1 || cut.parts <= ceil_div(size, cut.unit)),
            "parts cover the whole, and none is empty");
  }

  void check(const Depth& sum) const {
    int64_t next = 0;
    for (const Depth::Chunk& chunk : sum.chunks) {
      require(chunk.end > next && chunk.end <= length(sum.segments), "no chunk is empty");
      int64_t steps = 0;
      for (; next < chunk.end; ++next) steps += sum.segments[next].length;
      require(steps == chunk.length, "a chunk is as long as its segments");
    }
    require(next > 0 && next == length(sum.segments), "chunks cover the sum");
  }
};

}  // namespace

void verify(const Plan& plan) {
  const Verifier verifier{plan};
  for (const Weight& weight : plan.weights) {
    verifier.require(weight.place.base == Place::Input, "weights are inputs");
    verifier.check(weight.place);
    if (weight.form == Weight::Panels) verifier.check(weight.packing);
  }
  verifier(plan.body);
}

}  // namespace lazuli::plan
