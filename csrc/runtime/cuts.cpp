// Proposes cuts that make pieces recur, and takes those that cost little at each run.
#include "runtime/cuts.h"

#include "runtime/repeats.h"

namespace lazuli::runtime {
namespace {

using trace::Trace;

// Planning is counted in units of about two microseconds: one for each operand and result.
constexpr int kUnitsOfAGemm = 12;
// Starting a piece takes about one unit at each run, and finding it a few at each compile.
constexpr int kSmallestPiece = 48;
// What a cut may add to the traffic of each run, for each unit that it saves at a new shape. That
// takes a tenth as long.
constexpr int64_t kBytesForAUnit = 4 << 10;
// A value that has to be stored also takes a kernel of its own.
constexpr int64_t kBytesOfALaunch = 2 << 10;
constexpr int64_t kUnaffordable = int64_t{1} << 40;
// Inputs of this size are worth a cut that spares them a copy.
constexpr int64_t kBytesWorthACut = 64 << 10;

// For each slot, the bytes that are moved only because it crosses a cut.
Words losses_of(const Trace& trace, const Liveness& liveness) {
  struct Value {
    const trace::Layout* made_as = nullptr;
    int readers = 0;
    bool is_multiplied = false, is_scores = false, is_channels_last = false;
  };
  std::vector<Value> values(trace.slots.size());
  Words losses(trace.slots.size());
  for (int node = 0; node < length(trace.nodes); ++node) {
    if (!liveness.is_needed[node]) continue;
    const trace::Signature& call = *trace.nodes[node].signature;
    const std::span<const int32_t> slots = trace.slots_of(node);
    const bool multiplies = call.op->has(trace::kMultiplies);
    Value made{.is_scores = call.op->has(trace::kSoftmax),
               .is_channels_last = call.op->has(trace::kConvolves)};
    int rank = 0;
    for (const trace::Argument* tensor : call.tensors) {
      const int slot = slots[tensor->tensor];
      Value& value = values[slot];
      ++value.readers;
      value.is_multiplied |= multiplies;
      // The updates of a parameter would share a kernel.
      if (tensor->written && call.op->pointwise && liveness.first_write[slot] < node)
        losses[slot] = tensor->layout.numel() * tensor->layout.item_bytes() + kBytesOfALaunch;
      if (multiplies || value.made_as == nullptr || *value.made_as != tensor->layout) continue;
      made.is_scores |= value.is_scores && call.op->pointwise;
      made.is_channels_last |= value.is_channels_last;
      rank = std::max(rank, tensor->layout.rank());
    }
    for (size_t next = call.tensors.size(); const trace::Layout& layout : call.results) {
      if (!layout.defined()) continue;
      Value& value = values[slots[next++]] = made;
      value.made_as = &layout;
      value.is_channels_last &= layout.rank() >= std::max(rank, 3);
    }
  }
  for (int slot = 0; slot < length(values); ++slot) {
    const trace::Slot& info = trace.slots[slot];
    const Value& value = values[slot];
    if (info.input || info.live) continue;
    const bool is_stored_anyway = !value.is_scores && (value.is_multiplied || value.readers > 1);
    losses[slot] = value.is_channels_last ? kUnaffordable
                   : is_stored_anyway     ? 0
                                          : info.bytes + kBytesOfALaunch;
  }
  return losses;
}

class Cutter {
 public:
  Cutter(const Trace& trace, const Liveness& liveness)
      : trace_(trace), liveness_(liveness), count_(length(trace.nodes)), units_(count_ + 1) {
    for (int node = 0; node < count_; ++node) {
      const int units = length(trace.slots_of(node)) + (multiplies(node) ? kUnitsOfAGemm : 0);
      units_[node + 1] = units_[node] + (liveness.is_needed[node] ? units : 0);
    }
  }

  std::vector<int> run() {
    budgets_.assign(count_, -1);
    if (units_.back() >= 2 * kSmallestPiece) {
      losses_ = losses_of(trace_, liveness_);
      propose_between_phases();
      Words symbols;
      for (const Trace::Node& node : trace_.nodes)
        symbols.push_back(static_cast<int64_t>(node.signature->digest));
      propose_between_repeats(Repeats(std::move(symbols)), 0, count_);
      refuse_the_costly();
    }
    return with_cuts_after_writes();
  }

 private:
  [[nodiscard]] bool multiplies(int node) const {
    return liveness_.is_needed[node] && trace_.nodes[node].signature->op->has(trace::kMultiplies);
  }
  [[nodiscard]] int units(int begin, int end) const { return units_[end] - units_[begin]; }
  void propose(int node, int units) {
    if (node > 0 && node < count_) budgets_[node] = units * kBytesForAUnit;
  }

  // Calls `visit` with each slot that a call is the first to write.
  void for_each_made(int node, const auto& visit) const {
    const std::span<const int32_t> slots = trace_.slots_of(node);
    for (int k = 0; k < length(slots); ++k) {
      const int slot = slots[k];
      if (liveness_.first_write[slot] == node && liveness_.last_use[slot] > node &&
          trace_.writes(node, k))
        visit(slot);
    }
  }

  // What prepares the inputs changes more often than the network. And where no temporary is left,
  // a pass through the network is over: an optimizer that follows has the same shapes every time.
  void propose_between_phases() {
    bool has_multiplied = false, is_in_a_pass = false;
    for (int node = 0, busy_until = 0, start = 0; node < count_; ++node) {
      const int rest = units(node, count_);
      if (rest < kSmallestPiece) break;
      if (is_in_a_pass && busy_until < node && units(start, node) >= kSmallestPiece) {
        propose(start = node, rest);
        is_in_a_pass = false;
      }
      if (multiplies(node) && !std::exchange(has_multiplied, true) && units_[node] > 0)
        propose(node, rest);
      is_in_a_pass |= multiplies(node);
      for_each_made(node, [&](int slot) {
        if (!trace_.slots[slot].input && !trace_.slots[slot].live)
          busy_until = std::max(busy_until, liveness_.last_use[slot]);
      });
    }
  }

  // The place in a period where a cut loses least, and then where the least crosses it.
  [[nodiscard]] int best_phase(int begin, int period) const {
    struct Cost {
      int64_t lost = 0, crossing = 0;
      uint64_t digest = 0;  // Ties fall the same way wherever the run starts.
      auto operator<=>(const Cost&) const = default;
    };
    std::vector<Cost> changes(2 * period + 1);
    for (int at = 0; at < period; ++at) {
      for_each_made(begin + at, [&](int slot) {
        const int life = liveness_.last_use[slot] - begin - at;
        if (life >= period) return;
        for (const auto& [where, sign] : {std::pair(at + 1, 1), {at + 1 + life, -1}}) {
          changes[where].lost += sign * losses_[slot];
          changes[where].crossing += sign * trace_.slots[slot].bytes;
        }
      });
    }
    std::vector<Cost> costs(period);
    Cost now;
    for (int at = 0; at < 2 * period; ++at) {
      costs[at % period].lost += now.lost += changes[at].lost;
      costs[at % period].crossing += now.crossing += changes[at].crossing;
      costs[at % period].digest = trace_.nodes[begin + at % period].signature->digest;
    }
    return static_cast<int>(std::ranges::min_element(costs) - costs.begin());
  }

  void propose_between_repeats(const Repeats& repeats, int begin, int end) {
    while (begin < end) {
      const std::optional<Repeats::Run> run = repeats.run_at(begin, end);
      if (!run) {
        ++begin;
        continue;
      }
      const int each = std::max(units(begin, begin + run->period), 1);
      const int turns = static_cast<int>(ceil_div(kSmallestPiece, each));
      const int stride = turns * run->period;
      if (begin + 2 * stride > run->end) {
        begin = run->end - run->period;
        continue;
      }
      const int first = begin + best_phase(begin, run->period);
      const bool recurs = first + 2 * stride <= run->end;
      // A period may have repeats of its own, as a pass through a network has layers.
      const bool is_long = each >= 4 * kSmallestPiece;
      for (int cut = recurs ? first : begin + stride; cut <= run->end; cut += stride) {
        if (recurs) propose(cut, turns * each);
        if (is_long) propose_between_repeats(repeats, begin, cut);
        begin = cut;
      }
    }
  }

  // A value's loss is paid once, at the first cut that it crosses.
  void refuse_the_costly() {
    std::vector<Small<int, 2>> ending(count_);
    int64_t unpaid = 0;
    for (int node = 0, last_cut = 0; node < count_; ++node) {
      if (unpaid <= budgets_[node]) {
        unpaid = 0;
        last_cut = node;
      } else {
        budgets_[node] = -1;
      }
      for_each_made(node, [&](int slot) {
        unpaid += losses_[slot];
        ending[liveness_.last_use[slot]].push_back(slot);
      });
      for (const int slot : ending[node])
        unpaid -= liveness_.first_write[slot] >= last_cut ? losses_[slot] : 0;
    }
  }

  // A piece overwrites no input before its last check or library call. If one of those needs what
  // has been written, the new contents would have to wait in a copy of the whole input.
  [[nodiscard]] std::vector<int> with_cuts_after_writes() const {
    std::vector<int> cuts;
    std::vector<int> follows_a_write(trace_.slots.size(), -1);  // In the piece that starts there.
    int64_t written = 0;
    for (int node = 0, start = 0; node < count_; ++node) {
      const trace::Signature& call = *trace_.nodes[node].signature;
      const std::span<const int32_t> slots = trace_.slots_of(node);
      const auto follows = [&](int slot) { return follows_a_write[slot] == start; };
      const auto is_checked = [&](const trace::Requirement& r) { return follows(slots[r.tensor]); };
      const bool is_a_call = call.may_fail || call.route != trace::Route::Generated;
      const bool waits = written >= kBytesWorthACut &&
                         (is_a_call ? std::ranges::any_of(slots, follows)
                                    : std::ranges::any_of(call.requirements, is_checked));
      if (waits || budgets_[node] >= 0) {
        cuts.push_back(start = node);
        written = 0;
      }
      if (!liveness_.is_needed[node]) continue;
      const bool passes_on = std::ranges::any_of(slots, follows);
      for (int k = 0; k < length(slots); ++k) {
        const int slot = slots[k];
        if (!trace_.writes(node, k) || follows(slot)) continue;
        const bool is_input = trace_.slots[slot].input || liveness_.first_write[slot] < start;
        if (is_input) written += trace_.slots[slot].bytes;
        if (is_input || passes_on) follows_a_write[slot] = start;
      }
    }
    return cuts;
  }

  const Trace& trace_;
  const Liveness& liveness_;
  int count_;
  std::vector<int> units_;  // Of the calls before each.
  Words losses_;
  Words budgets_;  // What a cut before each call may lose; -1 where there is to be none.
};

}  // namespace

std::vector<int> find_cuts(const Trace& trace, const Liveness& liveness) {
  const int interval = forced_cut_interval;
  if (interval == 0) return Cutter(trace, liveness).run();
  std::vector<int> cuts;
  for (int node = interval; node < length(trace.nodes); node += interval) cuts.push_back(node);
  return cuts;
}

}  // namespace lazuli::runtime
