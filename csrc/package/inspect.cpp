// A package as text.
#include <iomanip>

#include "base/text.h"
#include "package/grid.h"
#include "package/model.h"
#include "package/processor.h"
#include "package/tensors.h"

namespace lazuli::package {
namespace {

std::string size_text(double bytes) {
  if (bytes < 1e3) return str(bytes, " bytes");
  return bytes < 1e6 ? str(std::fixed, std::setprecision(1), bytes / 1e3, " kB")
                     : str(std::fixed, std::setprecision(1), bytes / 1e6, " MB");
}

std::string variant_text(const File& file, const Variant& variant, executor::Crew& crew) {
  const Code code = file.code(variant);
  file.check_data(code, crew, std::min(file.index().threads, usable_cores()));
  const auto total = [&](const std::set<int32_t>& blobs) {
    double bytes = 0;
    for (const int32_t blob : blobs) bytes += static_cast<double>(file.index().blobs[blob].bytes);
    return size_text(bytes);
  };
  const UsedBlobs used(code);
  std::set<int32_t> plans{variant.code};
  for (const Table& table : code.tables) plans.insert(table.blob);
  int64_t arena = code.working_bytes;
  for (const Schedule& schedule : code.schedules) {
    arena = std::max(arena, schedule.plan.arena_bytes + schedule.plan.spare_bytes);
  }
  const std::string lacking = lacking_for(variant);
  return str("  ", on_one_line(variant.name), ": ",
             lacking.empty() ? "runs here" : "needs " + on_one_line(lacking),
             "\n    features: ", on_one_line(join(variant.features, " ")), "\n    ",
             code.images.size(), " kernels, and their plans: ", total(plans),
             "\n    weights: ", total(used.packed), " packed, ", total(used.plain), " plain",
             "\n    working memory: ", size_text(static_cast<double>(arena)), "\n");
}

}  // namespace

std::string inspect(const std::string& path) {
  const File file(path, Access::Sample);
  std::string text = str(path, ": a Lazuli package of format ", file.format(), ", ",
                         size_text(static_cast<double>(file.bytes())), "\nsignatures\n");
  for (const Signature& signature : file.index().signatures) {
    text += str("  inputs ", text_of(signature.inputs), "\n    outputs ",
                text_of(signature.outputs), "\n");
    if (signature.grid >= 0) {
      const Grid& grid = file.index().grids[signature.grid];
      text += str("    or any of ", rows_of(grid) - std::ssize(grid.holes),
                  " shapes: ", text_of(grid, signature.inputs), "\n");
    }
    for (const Port& port : signature.inputs) {
      if (port.written) text += str("    writes to ", on_one_line(port.name), "\n");
    }
  }
  if (const auto& language = file.index().language) {
    text += str("a language model: a context of ", language->context, ", ", language->tokens,
                " tokens, stops at [", join(language->stops, ", "), "]\n");
  }
  if (!file.index().states.empty()) text += "state\n";
  for (const State& state : file.index().states) {
    text +=
        str("  ", on_one_line(state.name), ": ", size_text(static_cast<double>(state.bytes)), "\n");
  }
  text += "targets, the fastest first\n";
  Threads crew;
  for (const Variant& variant : file.index().variants) text += variant_text(file, variant, crew);
  return text;
}

}  // namespace lazuli::package
