// The rules of a plan: what the runtime takes for granted.
#include "base/error.h"
#include "plan/plan.h"

namespace lazuli::plan {
namespace {

class Verifier {
 public:
  Verifier(const Plan& plan, const std::string& name) : plan_(plan), name_(name) {}

  void operator()(const Sweep& sweep) const {
    check(sweep.loop);
    check(sweep.rows, sweep.loop.rows());
    check(sweep.columns, sweep.loop.columns());
    require(sweep.loop.scratch_bytes() <= plan_.scratch_bytes, "scratch memory suffices");
  }

  void operator()(const Product& product) const {
    check(product.a);
    check(product.b);
    product.blocks ? check_blocks(product) : check_tiles(product);
    require(product.weight < length(plan_.weights), "weights exist");
    require(product.few_rows ? product.in_place.has_value() : product.packing || product.chunked,
            "the right operand can be read");
    if (product.packs_first()) {
      const int64_t spare =
          product.weight >= 0 ? plan_.weights[product.weight].spare_bytes : plan_.spare_bytes;
      require(product.packing->bytes() <= spare, "spare memory suffices");
    }
    if (product.chunked) {
      const Product::Chunked& chunked = *product.chunked;
      (*this)(chunked.packing);
      check(chunked.transform);
      const int64_t rows =
          ceil_div(ceil_div(product.rows.count, kTileRows), chunked.blocks) * kTileRows;
      require(rows <= kMaxBlockRows &&
                  product.batches.count * rows * product.sums_row_bytes <= chunked.panel_at &&
                  chunked.points_at + product.batches.count * chunked.point_bytes <=
                      plan_.scratch_bytes,
              "the sums and the transform fit");
    }
    require(product.tile_rows == kTileRows || (product.tile_rows > 0 && product.matrix_words > 0),
            "only matrices have another height");
    require(product.rows_at_once >= 0 && product.panels_at_once > 0, "calls go forwards");
    const bool is_wide = product.panels_at_once > 1;
    require(!(is_wide || product.blocks) ||
                (!product.few_rows && !product.chunked && product.packed.chunks.size() == 1 &&
                 (!product.in_place || product.in_place->chunks.size() == 1)),
            "only whole sums stay in registers, or go by several panels");
    if (product.in_place) check(*product.in_place);
    if (product.packing) {
      (*this)(*product.packing);
      check(product.packed);
    }
    const int64_t tiles = ceil_div(product.rows.count, product.tile_rows);
    for (const Product::Tasks& tasks : {product.tasks, product.tasks_if_packed}) {
      const int64_t blocks = tasks.parts * tasks.blocks;
      check(tasks.groups, product.panels.parts);
      require(blocks >= 1 && blocks <= tiles, "no block is empty");
      const int64_t rows =
          std::min(product.rows.count, ceil_div(tiles, blocks) * product.tile_rows);
      const int64_t kept = is_wide ? std::min(rows, product.rows_at_once + 2) : rows;
      require(rows <= kMaxBlockRows &&
                  (product.blocks || kept * product.sums_row_bytes <= product.panel_at),
              "a block's sums fit");
    }
    const bool packs_panels = product.packing && !product.packing->transforms;
    require(product.panel_at + (packs_panels
                                    ? ceil_div(product.panels.parts, product.tasks.groups.parts) *
                                          product.packing->panel_bytes
                                    : 0) <=
                    product.staging_at &&
                product.staging_at + product.epilogue.scratch_bytes() <= plan_.scratch_bytes,
            "scratch memory suffices");
  }

  void operator()(const Region& region) const {
    const int axes = length(region.batches);
    require(region.dealing >= 0 && region.dealing < region.independent &&
                region.independent <= axes && product(region.batches) > 0 &&
                region.batches[region.dealing] <= region.rows.parts,
            "each task has rows");
    check(region.rows, region.rows.size);
    require(region.columns > 0 && region.column_block > 0 && region.column_block % kTileRows == 0,
            "blocks of columns are whole tiles");
    require(region.bounds.empty() ||
                (region.bounds.size() == 2 && length(region.bound_moves) == 2 * (axes + 2)),
            "bounds are a first column and an end");
    for (const Place& place : region.bounds) check(place);
    require(region.zeroed_bytes <= region.staging_at && region.staging_at <= plan_.scratch_bytes,
            "scratch memory suffices");
    for (const auto* steps : {&region.first, &region.each, &region.last}) {
      for (const Region::Step& step : *steps) check(step, region);
    }
  }

  void operator()(const Packing& packing) const {
    check(packing.loop);
    check(packing.panel, packing.loop);
    check(packing.panels, packing.loop.columns());
  }

  void operator()(const Copy& copy) const {
    check(copy.from, copy.bytes.size);
    check(copy.to, copy.bytes.size);
    check(copy.bytes, copy.bytes.size);
  }

  void operator()(const Call& call) const {
    for (const Place& place : call.operands) check(place);
    for (const Place& place : call.results) check(place);
  }

  void operator()(const Check& failure) const { check(failure.failed, 1); }

  void require(bool holds, const char* rule) const {
    if (!holds) internal_error("the launch ", name_, " breaks the rule: ", rule);
  }

  void check(const Place& place, int64_t bytes = 0) const {
    const int32_t count = place.base == Place::Input    ? plan_.inputs
                          : place.base == Place::Output ? plan_.outputs
                                                        : 1;
    require(place.index >= 0 && place.index < count, "inputs and outputs exist");
    require(place.base != Place::Arena || !place.moves.empty() ||
                (place.offset >= 0 && place.offset + bytes <= plan_.arena_bytes),
            "places lie in the arena");
  }

 private:
  void check_kernel(int32_t kernel) const {
    require(kernel >= 0 && kernel < plan_.kernels, "kernels exist");
  }

  void check_tiles(const Product& product) const {
    check(product.epilogue);
    check(product.sums, product.epilogue);
    check(product.panels, product.epilogue.columns());
    require(product.epilogue.rows() == product.batches.count * product.rows.count,
            "the epilogue covers the rows");
    require(length(product.tiles) * product.lanes >= product.panels.unit || product.few_rows,
            "a kernel for each width");
    for (const int32_t kernel : product.tiles) check_kernel(kernel);
  }

  void check_blocks(const Product& product) const {
    const Blocks& blocks = *product.blocks;
    const int64_t columns = product.panels.size;
    require(columns % product.lanes == 0, "registers hold whole vectors");
    check(blocks, std::min(columns, product.panels.unit) / product.lanes);
    check(blocks, (columns - 1) % product.panels.unit / product.lanes + 1);
    for (const Axes& rows : blocks.rows)
      require(rows.count == product.batches.count * product.rows.count, "tables cover the rows");
  }

  void check(const Blocks& blocks, int64_t vectors) const {
    require(vectors <= length(blocks.kernels), "a kernel for each width");
    check_kernel(blocks.kernels[vectors - 1]);
    require(blocks.places.size() <= kMaxRowTables + 1 && blocks.rows.size() <= kMaxRowTables &&
                blocks.column_steps.size() == blocks.places.size(),
            "an epilogue in registers has few places");
    for (const Place& place : blocks.places) check(place);
  }

  void check(const Region::Step& step, const Region& region) const {
    const int count = length(step.places());
    require(step.sides.size() == 3 && length(step.moves) == count * (length(region.batches) + 2),
            "a move for each axis and place");
    for (const int32_t at : step.in_scratch) require(at >= 0 && at < count, "places exist");
    if (const auto* loop = std::get_if<Loop>(&step.work)) {
      check(*loop);
      require(region.staging_at + loop->scratch_bytes() <= plan_.scratch_bytes,
              "scratch memory suffices");
      require(step.sides[2].kind == Region::Side::Fixed ||
                  (!loop->numbers.empty() && loop->numbers.size() <= Region::kMaxNumbers),
              "a reduction has few numbers");
      return;
    }
    const auto& multiply = std::get<Region::Multiply>(step.work);
    require(count >= 2 && multiply.lanes > 0 && length(multiply.a_rows) == step.sides[0].size &&
                multiply.row_table.size() == multiply.a_rows.size(),
            "tables cover the rows");
    for (const int32_t kernel : multiply.blocks.kernels) {
      if (kernel >= 0) check_kernel(kernel);
    }
    for (const Place& place : step.places()) check(place);
  }

  void check(const Loop& loop) const {
    const int count = length(loop.places);
    check_kernel(loop.kernel);
    require(loop.extents.size() >= 2 && product(loop.extents) > 0 && loop.rows_per_call > 0,
            "a loop has rows and columns");
    require(count <= kMaxPlaces && loop.strides.size() == count * loop.extents.size(),
            "a stride for each axis and place");
    for (int i = 0; i < count; ++i) {
      int64_t last = 0;
      for (int axis = 0; axis < length(loop.extents); ++axis) {
        last += (loop.extents[axis] - 1) * std::max<int64_t>(loop.strides[axis * count + i], 0);
      }
      check(loop.places[i], last + 1);
    }
    for (const Loop::Staged& staged : loop.staged) {
      check_kernel(staged.kernel);
      require(staged.place >= 0 && staged.place < count, "places exist");
    }
    for (const int32_t place : loop.streamed) require(place >= 0 && place < count, "places exist");
  }

  void check(const std::vector<int32_t>& offsets, const Loop& loop) const {
    for (const int32_t at : offsets) {
      require(at >= 0 && at < length(loop.places) && loop.places[at].base == Place::Number,
              "the launch supplies only offsets");
    }
  }

  void check(const Cut& cut, int64_t size) const {
    require(cut.size == size && cut.unit > 0 && cut.parts > 0 &&
                (cut.parts == 1 || cut.parts <= ceil_div(size, cut.unit)),
            "parts cover the whole, and none is empty");
  }

  void check(const Depth& depth) const {
    int64_t next = 0;
    for (const Depth::Chunk& chunk : depth.chunks) {
      require(chunk.end > next && chunk.end <= length(depth.segments), "no chunk is empty");
      int64_t steps = 0;
      for (; next < chunk.end; ++next) steps += depth.segments[next].length;
      require(steps == chunk.length, "a chunk is as long as its segments");
    }
    require(next > 0 && next == length(depth.segments), "chunks cover the sum");
  }

  const Plan& plan_;
  const std::string& name_;
};

}  // namespace

void verify(const Plan& plan) {
  const std::string packs = "that packs a weight";
  for (const Weight& weight : plan.weights) {
    const Verifier verifier(plan, packs);
    verifier.require(weight.place.base == Place::Input, "weights are inputs");
    verifier.check(weight.place);
    verifier(weight.packing);
  }
  const std::string repeats = "that starts some bands";
  for (int32_t next = 0; const Bands& bands : plan.bands) {
    const Verifier verifier(plan, repeats);
    verifier.require(next <= bands.begin && bands.begin < bands.end &&
                         bands.end <= length(plan.launches) && bands.count > 0,
                     "bands follow one another");
    for (next = bands.begin; next < bands.end; ++next)
      verifier.require(!std::holds_alternative<Call>(plan.launches[next].work),
                       "no call runs in bands");
  }
  for (const Launch& launch : plan.launches) {
    const Verifier verifier(plan, launch.name);
    verifier.require(launch.threads >= 1, "it has a thread");
    verifier.require(launch.merged >= 0 && launch.merged < kMaxMerged &&
                         launch.merged <= &plan.launches.back() - &launch,
                     "merged launches exist");
    for (const Launch& each : std::span(&launch, launch.merged > 0 ? launch.merged + 1 : 0)) {
      const auto* product = std::get_if<Product>(&each.work);
      verifier.require(
          product != nullptr && !each.guard && !product->chunked && !product->packs_first(),
          "only plain products are merged");
    }
    if (launch.guard) verifier.check(launch.guard->flags, launch.guard->bytes);
    std::visit(verifier, launch.work);
  }
}

}  // namespace lazuli::plan
