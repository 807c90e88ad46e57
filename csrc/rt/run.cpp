// Takes the memory of a run, packs its weights, and goes through its launches.
#include "rt/run.h"

#include <cstring>

#include "base/error.h"
#include "observe/metrics.h"
#include "rt/frame.h"

namespace lazuli::rt {
namespace {

class Run {
 public:
  Run(const plan::Plan& plan, std::span<const Code> kernels, const Arguments& arguments)
      : plan_(plan),
        arguments_(arguments),
        memory_(memory::block(plan.arena_bytes + plan.scratch_bytes * arguments.threads)),
        workers_(arguments.threads),
        weights_(plan.weights.size()),
        frame_{kernels,       arguments.inputs, arguments.outputs, arguments.params,
               memory_.get(), workers_,         weights_} {
    for (int thread = 0; thread < arguments.threads; ++thread) {
      workers_[thread].scratch = memory_.get() + plan.arena_bytes + thread * plan.scratch_bytes;
    }
  }

  bool operator()() {
    find_weights();
    const std::span launches = plan_.launches;
    bool good = true;
    for (int next = 0; good && next < length(launches);) {
      // A call uses the threads in its own way, so it runs outside the team.
      int end = next + 1;
      while (!is_call(next) && end < length(launches) && !is_call(end)) ++end;
      const bool shares =
          std::any_of(&launches[next], launches.data() + end,
                      [](const plan::Launch& launch) { return launch.threads > 1; });
      Team::gather(arguments_.crew, shares ? arguments_.threads : 1, [&](Team& team) {
        for (; good && next < end; next = after(next)) {
          // An observer times each launch by itself.
          if (const int merged = launches[next].merged; merged > 0 && !arguments_.around) {
            run_merged(launches.subspan(next, merged + 1), frame_, team);
            launched_ += merged + 1;
            next += merged;
            continue;
          }
          const auto launch = [&] { good = run(launches[next], team); };
          arguments_.around ? arguments_.around(next, std::ref(launch)) : launch();
          if (!good && arguments_.on_failure) arguments_.on_failure(next);
        }
      });
    }
    launched_in_all += launched_;
    return good;
  }

  void pack(const plan::Packing& packing, char* to) const {
    Team::gather(arguments_.crew, arguments_.threads,
                 [&](Team& team) { pack_all(packing, to, frame_, team, team.size()); });
  }

 private:
  [[nodiscard]] bool is_call(int launch) const {
    return std::holds_alternative<plan::Call>(plan_.launches[launch].work);
  }

  int after(int launch) {
    if (bands_ == plan_.bands.end() || launch + 1 != bands_->end) return launch + 1;
    if (++frame_.band < bands_->count) return bands_->begin;
    frame_.band = 0;
    return bands_++->end;
  }

  // Null if there is no room: a packed copy is only ever a way to be faster.
  std::shared_ptr<char> packed_copy(const plan::Packing& packing) {
    std::shared_ptr<char> copy;
    try {
      copy = memory::block(packing.bytes());
    } catch (const OutOfMemory&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
    ++packed_in_all;
    pack(packing, copy.get());
    return copy;
  }

  void find_weights() {
    int64_t spare_bytes = plan_.spare_bytes;
    Words recipe;
    for (int i = 0; i < length(weights_); ++i) {
      const plan::Weight& weight = plan_.weights[i];
      const Input& input = arguments_.inputs[weight.place.index];
      weights_[i] = arguments_.weights.empty() ? input.packed : arguments_.weights[i];
      if (input.derived != nullptr && !weights_[i]) {
        const int64_t moved = frame_.resolve(weight.place) - as_number(input.data) + input.offset -
                              weight.place.offset;
        recipe = weight.recipe;
        recipe.push_back(moved + weight.place.offset);
        // It is made at the second request, which a second use in this run would be.
        for (int use = 0; use < std::min<int64_t>(weight.uses, 2) && !weights_[i]; ++use) {
          weights_[i] =
              input.derived->get(recipe, {moved + weight.source_begin, moved + weight.source_end},
                                 [&] { return packed_copy(weight.packing); });
        }
        if (weights_[i] && arguments_.on_kept) arguments_.on_kept(weight, weights_[i]);
      }
      if (!weights_[i]) spare_bytes = std::max(spare_bytes, weight.spare_bytes);
    }
    if (spare_bytes > 0) frame_.spare = (spare_ = memory::block(spare_bytes)).get();
  }

  [[nodiscard]] bool is_due(const plan::Guard& guard) const {
    const char* flags = frame_.pointer(guard.flags);
    return std::any_of(flags, flags + guard.bytes, [](char flag) { return flag != 0; }) ==
           guard.if_any;
  }

  bool run(const plan::Launch& launch, Team& team) {
    if (launch.guard && !is_due(*launch.guard)) return true;
    ++launched_;
    if (const auto* sweep = std::get_if<plan::Sweep>(&launch.work)) {
      run_sweep(*sweep, frame_, team, launch.threads);
    } else if (const auto* product = std::get_if<plan::Product>(&launch.work)) {
      run_product(*product, frame_, team, launch.threads);
    } else if (const auto* region = std::get_if<plan::Region>(&launch.work)) {
      run_region(*region, frame_, team, launch.threads);
    } else if (const auto* copy = std::get_if<plan::Copy>(&launch.work)) {
      run_copy(*copy, team, launch.threads);
    } else if (const auto* call = std::get_if<plan::Call>(&launch.work)) {
      return arguments_.call(call->number, pointers(call->operands), pointers(call->results));
    } else {
      return *frame_.pointer(std::get<plan::Check>(launch.work).failed) == 0;
    }
    return true;
  }

  void run_copy(const plan::Copy& copy, Team& team, int threads) const {
    copied_in_all += copy.bytes.size;
    team.run(threads, copy.bytes.parts, [&](int64_t part, int /*thread*/) {
      const auto [begin, end] = copy.bytes.part(part);
      std::memcpy(frame_.pointer(copy.to) + begin, frame_.pointer(copy.from) + begin, end - begin);
    });
  }

  [[nodiscard]] std::vector<char*> pointers(const std::vector<plan::Place>& places) const {
    std::vector<char*> result(places.size());
    std::ranges::transform(places, result.begin(),
                           [&](const plan::Place& place) { return frame_.pointer(place); });
    return result;
  }

  static inline metrics::Counter& launched_in_all = metrics::counter("kernels_launched");
  static inline metrics::Counter& packed_in_all = metrics::counter("weights_packed");
  static inline metrics::Counter& copied_in_all = metrics::counter("bytes_copied");

  const plan::Plan& plan_;
  const Arguments& arguments_;
  memory::Block memory_, spare_;
  std::vector<Worker> workers_;
  std::vector<std::shared_ptr<char>> weights_;
  Frame frame_;
  std::vector<plan::Bands>::const_iterator bands_ = plan_.bands.begin();  // The next to end.
  int64_t launched_ = 0;
};

}  // namespace

void pack(const plan::Plan& plan, const plan::Weight& weight, std::span<const Code> kernels,
          const Arguments& arguments, char* to) {
  const plan::Plan only_scratch{.scratch_bytes = plan.scratch_bytes};
  Run(only_scratch, kernels, arguments).pack(weight.packing, to);
}

bool run(const plan::Plan& plan, std::span<const Code> kernels, const Arguments& arguments) {
  return Run(plan, kernels, arguments)();
}

}  // namespace lazuli::rt
