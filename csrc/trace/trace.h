#pragma once

#include "ir/sharding.h"
#include "observe/source.h"
#include "trace/signature.h"

namespace lazuli::trace {

// A storage, for the length of one trace.
struct Slot {
  int64_t bytes = 0;
  bool input = false;  // It has contents at the start.
  bool written = false;
  bool live = false;      // Its contents are wanted at the end.
  bool changing = false;  // An input that is being trained.
  bool donated = false;   // A dead input, whose memory the back end may take for an output.
  const ir::Sharding* sharding = nullptr;  // On XLA: as it comes, and as it is to be kept.

  [[nodiscard]] bool is_output() const { return written && live; }
};

// Operators that read and write storages in order, exactly as eager would run them.
struct Trace {
  struct Node {
    SignatureRef signature;
    int first_slot;   // In `wiring`: the slots of its tensors, then those of its defined results.
    int first_param;  // In `params`.
    const Source* source = nullptr;  // Only where an error or an observer may need it.
    bool checked = false;            // Its requirements are known to be met.

    [[nodiscard]] bool may_raise() const {
      return signature->may_fail || (!checked && !signature->requirements.empty());
    }
  };

  std::vector<Node> nodes;
  std::vector<int32_t> wiring;
  std::vector<ir::Word> params;
  std::vector<Slot> slots;

  [[nodiscard]] std::span<const int32_t> slots_of(int node) const {
    const int end = node + 1 < length(nodes) ? nodes[node + 1].first_slot : length(wiring);
    return std::span(wiring).subspan(nodes[node].first_slot, end - nodes[node].first_slot);
  }
  [[nodiscard]] std::span<const ir::Word> params_of(int node) const {
    return std::span(params).subspan(nodes[node].first_param, nodes[node].signature->num_params);
  }
  // Whether the node writes the k-th of its slots.
  [[nodiscard]] bool writes(int node, int k) const {
    const auto& tensors = nodes[node].signature->tensors;
    return k >= length(tensors) || tensors[k]->written;
  }

  [[nodiscard]] bool may_raise() const { return std::ranges::any_of(nodes, &Node::may_raise); }
  [[nodiscard]] bool has_mesh() const {
    return std::ranges::any_of(slots, ir::is_on_a_mesh, &Slot::sharding) ||
           std::ranges::any_of(nodes, [](const Node& n) { return n.signature->op->has(kShards); });
  }

  // Everything but the params. It names signatures by address, so whoever keeps it keeps them.
  void append_key(Words& key) const {
    spell(key, [](const Signature& signature) { return reinterpret_cast<int64_t>(&signature); });
  }

  // A hash of the same, which outlives the signatures.
  [[nodiscard]] uint64_t digest() const {
    Words words;
    spell(words, [](const Signature& signature) { return signature.digest; });
    return HashWords()(words);
  }

  void spell(Words& words, const auto& name_of) const {
    words.push_back(length(nodes));
    for (const Node& node : nodes)
      words.push_back(name_of(*node.signature) ^ (node.checked ? 1 : 0));
    words.insert(words.end(), wiring.begin(), wiring.end());
    for (const Slot& slot : slots) {
      if (slot.sharding != nullptr) words.push_back(-reinterpret_cast<int64_t>(slot.sharding));
      words.push_back(slot.bytes << 4 | (slot.donated ? 8 : 0) | (slot.input ? 4 : 0) |
                      (slot.is_output() ? 2 : 0) | (slot.changing ? 1 : 0));
    }
  }
};

}  // namespace lazuli::trace
