#include "packager/packager.h"

#include <utility>

#include "package/file.h"
#include "package/grid.h"
#include "packager/schedules.h"
#include "packager/tables.h"
#include "packager/targets.h"

namespace lazuli::packager {
namespace {

using package::Binding;

package::Port port_for(const Label& label, Tensor tensor, bool written) {
  // DLPack's codes, in the order of ir::DType.
  constexpr std::array<uint8_t, 10> kCodes{6, 1, 0, 0, 0, 0, 2, 4, 2, 2};
  if (label.is_complex) tensor.shape.pop_back();
  return {label.name,
          label.is_complex ? uint8_t{kDLComplex} : kCodes[static_cast<int>(tensor.dtype)],
          static_cast<uint8_t>((label.is_complex ? 16 : 8) * size_of(tensor.dtype)),
          std::move(tensor.shape), written};
}

std::vector<Words> output_shapes(const Family& family, const Example& example) {
  std::vector<Words> shapes;
  shapes.reserve(example.outputs.size());
  for (int i = 0; i < length(example.outputs); ++i)
    shapes.push_back(port_for(family.outputs[i], example.outputs[i], true).shape);
  return shapes;
}

bool writes_input(const Example& example, int input) {
  return std::ranges::count(example.graph.outputs, example.input_numbers[input],
                            &ir::Output::replaces) > 0;
}

bool has_sizes(const Family& family) { return !family.grid.sizes.empty(); }

}  // namespace

class Writer::Work {
 public:
  Work(int descriptor, Model model, Options options)
      : model_(std::move(model)), options_(std::move(options)), blobs_(descriptor) {
    index_.threads = options_.threads;
    index_.language = model_.language;
    std::vector<Example> probes;
    std::vector<std::span<const Example>> own;
    for (const Family& family : model_.families) {
      for (const int64_t row : family.probes) probes.push_back(family.example(row));
      grid_of_.push_back(has_sizes(family) ? length(index_.grids) : -1);
      if (has_sizes(family)) index_.grids.push_back(family.grid);
    }
    for (std::span<const Example> rest = probes; const Family& family : model_.families) {
      own.push_back(rest.first(family.probes.size()));
      rest = rest.subspan(family.probes.size());
    }
    for (const auto& [family, row] : model_.signatures) add_signature(family, row, own[family]);
    for (const Held& tensor : model_.held)
      bindings_.push_back(tensor.is_state ? add_state(tensor) : Binding());
    for (const std::string& name : options_.targets) add_target(name, probes);
  }

  [[nodiscard]] int64_t plans() const {
    int64_t rows = 0;
    for (const Family& family : model_.families) rows += rows_of(family.grid);
    return rows * std::ssize(planners_);
  }

  int64_t advance() {
    // Enough that threads seldom wait for the last, and few enough to stay in memory.
    constexpr int64_t kRowsForEachThread = 16;
    if (variant_ == length(planners_)) {
      finish();
      return 0;
    }
    if (!scheduler_)
      scheduler_.emplace(planners_[variant_].target, options_, model_.held, bindings_, blobs_);
    const int64_t rows = rows_of(model_.families[family_].grid);
    const int64_t count = std::min(rows - row_, kRowsForEachThread * options_.compile_threads);
    add_rows(count);
    row_ += count;
    if (row_ == rows) finish_family();
    if (family_ == length(model_.families)) finish_variant();
    return count;
  }

 private:
  void add_signature(int number, int64_t row, std::span<const Example> probes) {
    const Family& family = model_.families[number];
    const Example example = family.example(row);
    package::Signature& signature = index_.signatures.emplace_back(
        package::Signature{.structure = family.structure, .grid = grid_of_[number]});
    for (int i = 0; i < length(example.inputs); ++i) {
      const auto writes = [i](const Example& probe) { return writes_input(probe, i); };
      signature.inputs.push_back(
          port_for(family.inputs[i], example.inputs[i], std::ranges::any_of(probes, writes)));
    }
    for (int i = 0; i < length(example.outputs); ++i)
      signature.outputs.push_back(port_for(family.outputs[i], example.outputs[i], true));
  }

  Binding add_state(const Held& tensor) {
    const bool is_zero = tensor.bytes.find_first_not_of('\0') == std::string_view::npos;
    index_.states.push_back(
        {tensor.name, std::ssize(tensor.bytes), is_zero ? -1 : blobs_.add(tensor.bytes)});
    return {Binding::State, length(index_.states) - 1};
  }

  // An extension gets a variant only if some kernel uses it. The host needs only its best.
  void add_target(const std::string& name, std::span<const Example> probes) {
    std::vector<std::pair<package::Variant, Planner>> distinct;
    for (Candidate& candidate : candidates_for(name, options_)) {
      // After a failed step, the runtime takes a language model's cache for empty.
      Planner planner(probes, candidate.target, !model_.language);
      if (!distinct.empty() && planner.has_same_kernels(distinct.back().second)) continue;
      if (name == "host") distinct.clear();
      distinct.emplace_back(std::move(candidate.variant), std::move(planner));
    }
    for (auto& [variant, planner] : distinct) {
      if (std::ranges::count(index_.variants, variant.name, &package::Variant::name) > 0) continue;
      index_.variants.push_back(std::move(variant));
      planners_.push_back(std::move(planner));
    }
  }

  // Kernels and blobs are numbered in the order of the rows, so the threads change no byte.
  void add_rows(int64_t count) {
    struct Item {
      Example example;
      Planned planned;
      package::Schedule schedule;
      Row row;
    };
    const Family& family = model_.families[family_];
    std::vector<Item> items(count);
    executor::in_parallel(options_.compile_threads, count, [&](int64_t i) {
      items[i].example = family.example(row_ + i);
      items[i].planned = planners_[variant_](items[i].example);
    });
    for (Item& item : items) item.schedule = (*scheduler_)(item.example, item.planned);
    if (!has_sizes(family)) {
      items[0].schedule.signature =
          static_cast<int32_t>(std::ranges::find(model_.signatures, std::pair(family_, row_)) -
                               model_.signatures.begin());
      code_.schedules.push_back(std::move(items[0].schedule));
      return;
    }
    for (const Item& item : items) {
      used_.add(item.schedule);
      const plan::Plan& plan = item.schedule.plan;
      code_.working_bytes = std::max(code_.working_bytes, plan.arena_bytes + plan.spare_bytes);
      if (variant_ == 0) shapes_.add(Row(output_shapes(family, item.example)));
    }
    executor::in_parallel(options_.compile_threads, count, [&](int64_t i) {
      items[i] = {.row = Row(std::move(items[i].schedule))};
    });
    for (const Item& item : items) schedules_.add(item.row);
  }

  void finish_family() {
    if (const int grid = grid_of_[family_]; grid >= 0) {
      code_.tables.push_back(std::exchange(schedules_, {}).finish(blobs_));
      if (variant_ == 0)
        index_.grids[grid].output_shapes = std::exchange(shapes_, {}).finish(blobs_);
    }
    ++family_;
    row_ = 0;
  }

  void finish_variant() {
    code_.images = scheduler_->images();
    code_.plain.assign(used_.plain.begin(), used_.plain.end());
    code_.packed.assign(used_.packed.begin(), used_.packed.end());
    index_.variants[variant_++].code = blobs_.add(serialize(std::exchange(code_, {})));
    used_ = package::UsedBlobs(code_);
    scheduler_.reset();
    family_ = 0;
  }

  void finish() {
    // Within an architecture, each level has all features of those below it.
    std::ranges::sort(index_.variants, std::greater(), [](const package::Variant& variant) {
      return std::pair(variant.features.size(), variant.code);
    });
    blobs_.finish(std::move(index_));
  }

  const Model model_;
  const Options options_;
  Blobs blobs_;
  package::Index index_;
  std::vector<int32_t> grid_of_;   // For each family, or -1.
  std::vector<Binding> bindings_;  // For each held tensor, once it is in the file.
  std::vector<Planner> planners_;  // For each variant.

  // Where the next turn starts, and what has been made of that variant and that family.
  int variant_ = 0, family_ = 0;
  int64_t row_ = 0;
  std::optional<Scheduler> scheduler_;
  package::Code code_;
  package::UsedBlobs used_{code_};
  TableWriter schedules_, shapes_;
};

Writer::Writer(int descriptor, Model model, Options options)
    : work_(std::make_unique<Work>(descriptor, std::move(model), std::move(options))) {}
Writer::~Writer() = default;
int64_t Writer::advance() { return work_->advance(); }
int64_t Writer::plans() const { return work_->plans(); }

}  // namespace lazuli::packager
