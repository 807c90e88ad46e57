#include "cpu/weights.h"

#include <bit>
#include <cstring>

#include "base/dims.h"
#include "base/error.h"
#include "cpu/narrow.h"
#include "observe/metrics.h"

namespace lazuli::cpu {

void PackedWeight::download(char* to) const {
  const plan::Packing& packing = weight.packing;
  const plan::Nest& nest = packing.nest;
  const int own = nest.places[0].base == plan::Place::Own ? 0 : 1;
  const int from = 1 - own;
  plan::Axes rows{{nest.extents.begin(), nest.extents.end() - 1}};
  for (int axis = 0; axis < length(rows.extents); ++axis) {
    rows.a.push_back(nest.strides[2 * axis + from]);
    rows.b.push_back(nest.strides[2 * axis + own]);
  }
  const int64_t step = nest.strides[2 * length(rows.extents) + from];
  const auto copy = [&]<size_t Bytes> {
    for (int64_t i = 0; i < packing.batches.count * packing.panels.parts; ++i) {
      const plan::Range columns = packing.columns_of(i % packing.panels.parts);
      char* first = to + nest.places[from].offset + columns.begin * step +
                    packing.batches.offset(packing.batches.b, i / packing.panels.parts);
      for (int64_t row = 0, count = nest.rows(); row < count; ++row) {
        const char* packed = panels.get() + i * packing.panel_bytes + rows.offset(rows.b, row);
        char* place = first + rows.offset(rows.a, row);
        for (int64_t column = 0; column < columns.size(); ++column) {
          std::memcpy(place + column * step, packed + column * Bytes, Bytes);
        }
      }
    }
  };
  switch (packing.row_bytes / packing.panels.unit) {
    case 1: return copy.operator()<1>();
    case 2: return copy.operator()<2>();
    case 4: return copy.operator()<4>();
    default: return copy.operator()<8>();
  }
}

std::shared_ptr<char> kept_panels(const plan::Weight& weight, Derived& derived, int64_t offset,
                                  int64_t run_bytes, std::span<const executor::Code> kernels,
                                  const executor::Arguments& arguments) {
  // Null if there is no room: a packed copy is only ever a way to be faster.
  const auto pack = [&]() -> std::shared_ptr<char> {
    try {
      const memory::Block room = memory::block(run_bytes);
      std::shared_ptr<char> copy = memory::block(weight.packing.bytes());
      executor::pack(weight.packing, kernels, arguments, copy.get());
      return copy;
    } catch (const OutOfMemory&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  };
  for (const auto [param, bytes] : weight.place.moves) offset += arguments.params[param] * bytes;
  Small<int64_t, 32> recipe(weight.recipe.begin(), weight.recipe.end());
  recipe.push_back(offset + weight.place.offset);
  const Derived::Source source{offset + weight.source_begin, offset + weight.source_end};
  std::shared_ptr<char> panels = derived.get(recipe, source, pack);
  // It is made at the second request, which a second use in this run would be.
  return panels || weight.uses < 2 ? panels : derived.get(recipe, source, pack);
}

std::shared_ptr<char> kept_narrow(const plan::Weight& weight, Derived& derived, int64_t offset,
                                  int64_t run_bytes, const char* data) {
  static auto& packed = metrics::counter("weights_packed");
  // That it is not exact, or that there was no room, is kept too.
  const auto make = [&] {
    auto copy = std::make_shared<std::shared_ptr<char>>();
    try {
      const memory::Block room = memory::block(run_bytes);
      *copy = narrowed({std::bit_cast<const float*>(data + weight.source_begin),
                        (weight.source_end - weight.source_begin) / sizeof(float)},
                       weight.form == plan::Weight::Bf16 ? ir::DType::BF16 : ir::DType::F16);
    } catch (const OutOfMemory&) {  // NOLINT(bugprone-empty-catch): it is only a way to be faster.
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    }
    if (*copy) ++packed;
    return copy;
  };
  const Derived::Source source{offset + weight.source_begin, offset + weight.source_end};
  const auto copy =
      derived.of_plain_reads().get(Dims{weight.form, source.begin, source.end}, source, make);
  return copy ? *copy : nullptr;
}

}  // namespace lazuli::cpu
