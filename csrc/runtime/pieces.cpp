#include "runtime/pieces.h"

#include <unordered_map>

#include "runtime/cuts.h"

namespace lazuli::runtime {
namespace {

using trace::Trace;

// The inputs that are not to be packed and kept. A table whose rows are looked up keeps its one
// plain layout, also if it is an output layer's weight. And what goes into arithmetic is no weight:
// a first layer then has the same key as those whose input is a temporary.
std::vector<bool> find_unpackable(const Trace& trace) {
  std::vector<bool> found(trace.slots.size());
  for (int slot = 0; slot < length(found); ++slot)
    found[slot] = trace.slots[slot].changing || trace.slots[slot].written;
  for (const Trace::Node& node : trace.nodes) {
    const trace::Operator& op = *node.signature->op;
    const bool computes = op.pointwise && node.signature->tensors.size() > 1 && !op.in_place;
    const size_t count = computes                  ? node.signature->tensors.size()
                         : op.has(trace::kLooksUp) ? 1
                                                   : 0;
    for (const int slot : std::span(trace.wiring).subspan(node.first_slot, count))
      found[slot] = true;
  }
  return found;
}

class Extractor {
 public:
  explicit Extractor(const Trace& whole)
      : liveness(whole),
        whole_(whole),
        unpackable_(find_unpackable(whole)),
        own_slot_(whole.slots.size(), -1) {}

  // Slots are numbered as the piece comes to them, so equal pieces are equal traces.
  void extract(int begin, int end, Trace& trace, Pieces::Piece& piece) {
    trace.nodes.clear();
    trace.wiring.clear();
    trace.slots.clear();
    for (int node = begin; node < end; ++node) {
      const Trace::Node& call = whole_.nodes[node];
      trace.nodes.push_back({call.signature, length(trace.wiring),
                             call.first_param - piece.first_param, nullptr, call.checked});
      for (int k = 0; const int slot : whole_.slots_of(node)) {
        if (own_slot_[slot] < 0) {
          own_slot_[slot] = length(piece.slots);
          piece.slots.push_back(slot);
          trace.slots.push_back(as_seen_from(slot, begin, end));
        }
        trace.wiring.push_back(own_slot_[slot]);
        trace.slots[own_slot_[slot]].written |= whole_.writes(node, k++);
      }
    }
    for (const int slot : piece.slots) own_slot_[slot] = -1;
    const int last =
        end < length(whole_.nodes) ? whole_.nodes[end].first_param : length(whole_.params);
    piece.params.assign(whole_.params.begin() + piece.first_param, whole_.params.begin() + last);
  }

  const Liveness liveness;

 private:
  [[nodiscard]] trace::Slot as_seen_from(int slot, int begin, int end) const {
    const trace::Slot& info = whole_.slots[slot];
    const auto is_wanted_from = [&](int node) {
      return info.live || liveness.last_use[slot] >= node;
    };
    const bool input = info.input || (liveness.first_write[slot] < begin && is_wanted_from(begin));
    return {.bytes = info.bytes,
            .input = input,
            .live = is_wanted_from(end),
            .changing = input && unpackable_[slot]};
  }

  const Trace& whole_;
  std::vector<bool> unpackable_;
  std::vector<int> own_slot_;
};

}  // namespace

Pieces cut_into_pieces(const Trace& trace, const std::vector<bool>& varying) {
  Extractor extractor(trace);
  std::vector<int> ends = find_cuts(trace, extractor.liveness);
  ends.push_back(length(trace.nodes));
  Pieces result;
  std::unordered_map<Words, int, HashWords> numbers;
  Trace extracted;
  Words key;
  for (int begin = 0; const int end : ends) {
    Pieces::Piece& piece = result.pieces.emplace_back();
    piece.first_node = begin;
    piece.first_param = begin == 0 ? 0 : trace.nodes[begin].first_param;
    extractor.extract(std::exchange(begin, end), end, extracted, piece);
    key.clear();
    extracted.append_key(key);
    piece.form = numbers.try_emplace(key, length(result.forms)).first->second;
    if (piece.form == length(result.forms)) {
      extracted.params = piece.params;
      result.forms.push_back({std::move(extracted), std::vector<bool>(piece.params.size()), key});
      extracted = {};
    }
    Pieces::Form& form = result.forms[piece.form];
    for (int i = 0, whole = piece.first_param; i < length(piece.params); ++i, ++whole) {
      if (piece.params[i] != form.trace.params[i] || (whole < length(varying) && varying[whole]))
        form.varying[i] = true;
    }
  }
  for (Pieces::Form& form : result.forms) {
    for (int i = 0; i < length(form.varying); ++i) {
      if (form.varying[i]) form.key.push_back(i);
    }
  }
  return result;
}

}  // namespace lazuli::runtime
