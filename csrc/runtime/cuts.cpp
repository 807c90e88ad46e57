// Proposes cuts that make pieces recur, and takes those that cost little at each run.
#include "runtime/cuts.h"

#include <ranges>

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
// An image crosses a cut in eager's layout, and so is transposed twice, outside any epilogue.
constexpr int64_t kLossOfATransposition = 16;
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
    losses[slot] = value.is_channels_last ? kLossOfATransposition * (info.bytes + kBytesOfALaunch)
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
      propose_between_ragged_turns();
      propose_between_repeats(repeats_of([](const auto& call) { return call.digest; }), 0, count_);
      propose_around_growth();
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

  [[nodiscard]] bool any_of(int begin, int end, const auto& has) const {
    return std::ranges::any_of(std::span(trace_.nodes).subspan(begin, end - begin),
                               [&](const Trace::Node& node) { return has(*node.signature); });
  }
  [[nodiscard]] Repeats repeats_of(const auto& symbol_of) const {
    Words symbols;
    symbols.reserve(count_);
    for (const Trace::Node& node : trace_.nodes)
      symbols.push_back(static_cast<int64_t>(symbol_of(*node.signature)));
    return Repeats(std::move(symbols));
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

  struct Phase {
    int node;
    bool is_crossed;  // One turn hands something to the next.
  };

  // The first place in a period where a cut loses least, and then where the least crosses it.
  [[nodiscard]] Phase best_phase(int begin, int period) const {
    struct Cost {
      int64_t lost = 0, crossing = 0;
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
    }
    const auto best = std::ranges::min_element(costs);
    return {begin + static_cast<int>(best - costs.begin()), best->crossing > 0};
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
      const auto [first, is_crossed] = best_phase(begin, run->period);
      // Independent loops, such as an optimizer's, do better behind one barrier.
      const auto is_gemm = [](const auto& call) { return call.op->has(trace::kMultiplies); };
      const bool recurs = first + 2 * stride <= run->end &&
                          (is_crossed || any_of(begin, begin + run->period, is_gemm));
      // A period may have repeats of its own, as a pass through a network has layers.
      const bool is_long = each >= 4 * kSmallestPiece;
      for (int cut = recurs ? first : begin + stride; cut <= run->end; cut += stride) {
        // Any other cut would make this turn differ from the others.
        if (recurs && cut > first) std::fill_n(budgets_.begin() + begin + 1, stride - 1, -1);
        if (recurs) propose(cut, turns * each);
        if (is_long) propose_between_repeats(repeats, begin, cut);
        begin = cut;
      }
    }
  }

  // Turns that index with the same operators, as for each of some tables, each have sizes of their
  // own. One turn's sizes recur far sooner than those of all together.
  void propose_between_ragged_turns() {
    const auto indexes = [](const trace::Signature& call) { return !call.requirements.empty(); };
    if (!any_of(0, count_, indexes)) return;
    const Repeats repeats =
        repeats_of([](const auto& call) { return reinterpret_cast<uintptr_t>(call.op); });
    for (int begin = 0; begin < count_; ++begin) {
      const std::optional<Repeats::Run> run = repeats.run_at(begin, count_);
      if (!run) continue;
      const int period = run->period;
      const auto is_ragged = [&](int node) {
        const trace::SignatureRef& call = trace_.nodes[node].signature;
        return indexes(*call) && call->digest != trace_.nodes[node + period].signature->digest;
      };
      const bool ragged =
          std::ranges::any_of(std::views::iota(begin, run->end - period), is_ragged);
      const int first = ragged ? best_phase(begin, period).node : count_;
      for (int cut = first; cut <= run->end; cut += period)
        propose(cut, units(begin, begin + period));
      begin = run->end - period;
    }
  }

  // An input that is joined into a result, as a KV cache is, will be longer at the next step. Only
  // the calls from there to its last use have to be planned again.
  void propose_around_growth() {
    for (int node = 0; node < count_; ++node) {
      const auto grown_at = [&](int at) {
        const std::span<const int32_t> slots = trace_.slots_of(at);
        const bool grows = trace_.nodes[at].signature->op->has(trace::kJoinsAlongDim) &&
                           trace_.slots[slots.front()].input && trace_.slots[slots.back()].live;
        return grows ? liveness_.last_use[slots.back()] : -1;
      };
      int last = grown_at(node);
      if (last < 0 || units(node, last) > 2 * kSmallestPiece) continue;
      propose(node, kSmallestPiece);
      // Keys may be copied for each head before attention reads them.
      const auto goes_on = [&, end = last] {
        return node + 1 < count_ && !multiplies(node) && units(end, node) < kSmallestPiece;
      };
      while (node < last || goes_on()) last = std::max(last, grown_at(++node));
      propose(node + 1, kSmallestPiece);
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
