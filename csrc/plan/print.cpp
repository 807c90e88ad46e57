// Plans as text: for each launch its name, then the decisions that were made for it.
#include "base/text.h"
#include "plan/plan.h"

namespace lazuli::plan {
namespace {

std::string counted(int64_t count, const char* noun) {
  return str(count, " ", noun, count == 1 ? "" : "s");
}

std::string text_of(const Place& place) {
  std::string text = std::array{"", "arena", "in", "out", "params"}[place.base];
  if (place.base == Place::Input || place.base == Place::Output) text += str(place.index);
  if (place.offset != 0 || text.empty()) text += str(text.empty() ? "" : "+", place.offset);
  for (const Place::Move& move : place.moves)
    text +=
        str("+", move.bytes, move.param == Place::Move::kBand ? "*band" : str("*p", move.param));
  return text;
}

// Each array is named once, by its first place; counters and offsets are left out.
std::string text_of(const std::vector<Place>& places) {
  constexpr size_t kMostShown = 8;
  std::vector<std::string> names;
  for (const Place& place : places) {
    if (place.base == Place::Number || contains(names, text_of(place))) continue;
    names.push_back(names.size() == kMostShown ? "..." : text_of(place));
    if (names.size() > kMostShown) break;
  }
  return join(names, " ");
}

std::string text_of(const Loop& loop) {
  return str("kernel ", loop.kernel, " on ", text_of(loop.places),
             loop.staged.empty() ? "" : str(", ", loop.staged.size(), " transposed"));
}

std::string text_of(const Sweep& sweep) {
  return str(sweep.rows.parts, "x", sweep.columns.parts, " tasks; ", text_of(sweep.loop));
}

std::string text_of(const Blocks& blocks) {
  return "finished in registers, on " + text_of(blocks.places);
}

std::string text_of(const Product& product) {
  const bool kept = product.weight >= 0;
  const Product::Tasks& tasks =
      kept || product.packs_first() ? product.tasks_if_packed : product.tasks;
  const Depth& depth = !kept && product.in_place ? *product.in_place : product.packed;
  const char* form = kept                    ? "packed once"
                     : product.packs_first() ? "packed first"
                     : product.chunked       ? "transformed in chunks"
                     : product.few_rows      ? "read along the sum"
                     : product.in_place      ? "read in place"
                                             : "packed at each run";
  return str(counted(tasks.parts, "part"), " x ",
             counted(product.batches.count * tasks.groups.parts, "group"), " x ",
             counted(tasks.blocks, "block"), ", ", counted(length(depth.chunks), "chunk"), "; ",
             text_of(product.a), " * ", text_of(product.b), " ", form,
             product.matrix_words > 0 ? ", in matrices" : "", "; ",
             product.blocks ? text_of(*product.blocks) : "then " + text_of(product.epilogue));
}

std::string text_of(const Region& region) {
  std::vector<Place> places;
  for (const auto* steps : {&region.first, &region.each, &region.last}) {
    for (const Region::Step& step : *steps)
      places.insert(places.end(), step.places().begin(), step.places().end());
  }
  return str(counted(region.tasks(), "task"), "; ", counted(region.rows.parts, "block"),
             " of rows, columns by ", region.column_block,
             region.bounds.empty() ? "" : " within bounds", "; ",
             counted(length(region.each), "step"), " on ", text_of(places));
}

std::string text_of(const Copy& copy) {
  return str(copy.bytes.size, " bytes from ", text_of(copy.from), " to ", text_of(copy.to));
}

std::string text_of(const Call& call) {
  return str("from ", text_of(call.operands), " to ", text_of(call.results));
}

std::string text_of(const Check& check) { return "fails if " + text_of(check.failed); }

}  // namespace

std::string to_text(const Plan& plan) {
  std::string text = str(counted(plan.kernels, "kernel"), ", arena ", plan.arena_bytes,
                         " bytes, scratch ", plan.scratch_bytes, " bytes a thread\n");
  auto bands = plan.bands.begin();
  for (const Launch& launch : plan.launches) {
    if (bands != plan.bands.end() && bands->begin == &launch - plan.launches.data()) {
      text +=
          str("the next ", bands->end - bands->begin, " launches, in ", bands->count, " bands\n");
      ++bands;
    }
    text += launch.name;
    if (launch.guard) {
      text += str(launch.guard->if_any ? ", if any of " : ", if none of ",
                  text_of(launch.guard->flags));
    }
    if (launch.merged > 0) text += str(", together with the next ", launch.merged);
    text += str("\n  ", counted(launch.threads, "thread"), ", ",
                std::visit([](const auto& work) { return text_of(work); }, launch.work), "\n");
  }
  return text;
}

}  // namespace lazuli::plan
