// Makes a trace from an FX graph, once its sizes are known.
#include "fx/template.h"

#include "lower/lower.h"

namespace lazuli::fx {

int Template::add_slot(bool input, bool changing) {
  slots_.push_back({.input = input, .changing = changing});
  return length(slots_) - 1;
}

void Template::begin(const trace::Operator& op, c10::ScalarType default_dtype,
                     const Source* source) {
  calls_.emplace_back().key.start(op, default_dtype);
  current().source = source;
}

void Template::add_holes(size_t count) {
  const size_t end = current().key.words.size();
  for (size_t at = end - count; at < end; ++at) current().holes.push_back(static_cast<int32_t>(at));
}

void Template::number(trace::Argument::Kind kind, c10::ScalarType type, Term value) {
  current().numbers.emplace_back(current().key.words.size(), value);
  current().key.number(kind, type);
  current().params.push_back(value);
}

void Template::integers(trace::Argument::Kind kind, DimsRef terms) {
  current().key.integers(kind, terms);
  add_holes(terms.size());
}

void Template::result(const View& view) {
  if (view.slot < 0) {
    plain(trace::Argument::Undefined);
    return;
  }
  current().key.tensor(view.dtype, view.sizes, view.strides);
  add_holes(2 * view.sizes.size());
  current().slots.push_back(view.slot);
}

void Template::tensor(const View& view) {
  result(view);
  current().params.push_back(view.offset);
}

trace::Trace Template::bind(DimsRef values, std::span<const View> more_views,
                            DimsRef unsigned_terms) const {
  trace::Trace trace{.slots = slots_};
  const auto make_room = [&](int slot, const trace::Layout& layout, int64_t offset) {
    int64_t& bytes = trace.slots[slot].bytes;
    if (layout.numel() > 0)
      bytes = std::max(bytes, offset * layout.item_bytes() + layout.span_bytes());
  };
  trace::SignatureKey key;
  for (const Call& call : calls_) {
    key = call.key;
    for (const int32_t hole : call.holes) key.words[hole] = values[key.words[hole]];
    for (const auto& [position, term] : call.numbers) {
      if (contains(unsigned_terms, term)) key.make_unsigned(position);
    }
    key.forget_idle_strides();
    trace::SignatureRef signature = find_signature(key);
    if (!signature) {
      const std::shared_ptr<trace::Signature> fresh = key.decode();
      lower::classify(*fresh);
      signature = add_signature(key, fresh);
    }
    trace.nodes.push_back({signature, length(trace.wiring), length(trace.params), call.source});
    trace.wiring.insert(trace.wiring.end(), call.slots.begin(), call.slots.end());
    for (const Term term : call.params) trace.params.push_back(values[term]);

    const int32_t* slot = call.slots.begin();
    for (const trace::Argument* tensor : signature->tensors) {
      trace.slots[*slot].written |= tensor->written;
      make_room(*slot++, tensor->layout, values[call.params[tensor->param]]);
    }
    for (const trace::Layout& layout : signature->results) {
      if (!layout.defined()) continue;
      trace.slots[*slot].written = true;
      make_room(*slot++, layout, 0);
    }
  }
  for (const View& view : more_views) {
    make_room(view.slot, view.bind(values), values[view.offset]);
    trace.slots[view.slot].live = true;
  }
  return trace;
}

}  // namespace lazuli::fx
