#include "runtime/inputs.h"

#include <cstring>
#include <unordered_set>

#include "runtime/compile.h"
#include "trace/preview.h"

namespace lazuli::runtime {
namespace {

// A dead input is donated only where an output could use its memory.
void mark_donations(trace::Trace& trace) {
  std::unordered_set<int64_t> wanted;
  for (const trace::Slot& slot : trace.slots) {
    if (slot.is_output() && !slot.input) wanted.insert(slot.bytes);
  }
  for (trace::Slot& slot : trace.slots) {
    slot.donated = slot.input && !slot.live && wanted.contains(slot.bytes);
  }
}

// The bytes of an input that a trace reads.
struct Stretch {
  int64_t begin = 0;
  int64_t bytes = 0;
  bool needs_all = false;
};

struct Read {
  int slot;
  ir::Word* offset;
};

bool is_dense(const trace::Layout& layout) {
  int64_t distinct = 1;
  for (int dim = 0; dim < layout.rank(); ++dim) {
    if (layout.strides[dim] != 0) distinct *= layout.sizes[dim];
  }
  return distinct == span_of(layout.sizes, layout.strides);
}

// Returns the reads that leave out some of their storage. Several stretches of one storage keep it
// whole: the distance between them may change, which offsets can follow and a size cannot.
std::vector<Read> find_stretches(trace::Trace& trace, std::vector<Stretch>& stretches) {
  std::vector<Read> reads;
  for (const trace::Trace::Node& node : trace.nodes) {
    for (const trace::Argument* tensor : node.signature->tensors) {
      const int slot = trace.wiring[node.first_slot + tensor->tensor];
      const trace::Slot& info = trace.slots[slot];
      Stretch& stretch = stretches[slot];
      if (!info.input || info.written || stretch.needs_all) continue;
      const trace::Layout& layout = tensor->layout;
      ir::Word& offset = trace.params[node.first_param + tensor->param];
      const Stretch read{offset * layout.item_bytes(), layout.span_bytes()};
      if (read.bytes == 0) continue;
      const bool is_another =
          stretch.bytes > 0 && (stretch.begin != read.begin || stretch.bytes != read.bytes);
      stretch = {read.begin, read.bytes,
                 read.bytes == info.bytes || !is_dense(layout) || is_another};
      if (!stretch.needs_all) reads.push_back({slot, &offset});
    }
  }
  std::erase_if(reads, [&](const Read& read) { return stretches[read.slot].needs_all; });
  return reads;
}

}  // namespace

FittedInputs::FittedInputs(trace::Trace& trace, trace::Memory& memory) {
  if (backend_has_own_memory()) {
    mark_donations(trace);
    if (!trace.may_raise()) return;
    trace::Preview preview(trace, memory, true);
    for (int slot = 0; slot < length(trace.slots); ++slot) {
      Residence* home =
          trace.slots[slot].input ? memory.buffers[slot].residence : &memory.made[slot];
      if (memory::Block copy = preview.take(slot); copy && home != nullptr)
        copies_.emplace_back(home, std::move(copy));
    }
    return;
  }
  std::vector<Stretch> stretches(trace.slots.size());
  for (const auto& [slot, offset] : find_stretches(trace, stretches)) {
    changes_.emplace_back(offset, 0);
    const Stretch stretch = std::exchange(stretches[slot], {});
    if (stretch.bytes == 0) continue;  // An earlier read has shrunk it.
    changes_.emplace_back(&trace.slots[slot].bytes, stretch.bytes);
    ir::InputBuffer& buffer = memory.buffers[slot];
    buffer = {memory.fetch(slot) + stretch.begin, buffer.derived, stretch.begin};
  }
  for (auto& [place, value] : changes_) std::swap(*place, value);
}

FittedInputs::~FittedInputs() {
  for (const auto& [place, value] : changes_) *place = value;
  for (auto& [home, copy] : copies_) {
    if (home->on_host) continue;  // The back end has not run the trace.
    if (home->block) {
      std::memcpy(home->block.get(), copy.get(), home->remote->bytes());
    } else {
      home->block = std::move(copy);
    }
    home->on_host = true;
  }
}

}  // namespace lazuli::runtime
