// Binds a captured trace to the storages of one call, and runs it.
#include "device/capture.h"

#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/routes.h"
#include "trace/invoke.h"

namespace lazuli::device {

// How many bytes further into their storage the arguments on a slot lie than they did.
int64_t Capture::shift_of(int slot, std::span<const at::Tensor> arguments) const {
  const int first = places_[slot].argument;
  if (first < 0) return 0;
  const View& then = arguments_[first];
  return (arguments[first].storage_offset() - then.offset) * then.layout.item_bytes();
}

bool Capture::accepts(std::span<const at::Tensor> arguments) const {
  if (arguments.size() != arguments_.size()) return false;
  std::unordered_map<const c10::StorageImpl*, int> slots;
  for (int i = 0; i < length(arguments); ++i) {
    const at::Tensor& now = arguments[i];
    const View& then = arguments_[i];
    if (!now.is_privateuseone() || now.layout() != at::kStrided ||
        !trace::layout_of(now).lies_as(then.layout) || now.requires_grad() != then.requires_grad ||
        now.is_conj() != then.conj || now.is_neg() != then.neg) {
      return false;
    }
    const Place& place = places_[then.slot];
    const int64_t shift = shift_of(then.slot, arguments);
    const c10::StorageImpl* storage = now.storage().unsafeGetStorageImpl();
    if (!now.is_alias_of(arguments[place.argument]) ||
        (now.storage_offset() - then.offset) * then.layout.item_bytes() != shift ||
        shift % place.unit != 0 || (place.end > 0 && place.begin + shift < 0) ||
        (place.end > 0 && place.end + shift > static_cast<int64_t>(storage->nbytes()))) {
      return false;
    }
    if (place.pinned && (storage != place.storage._unsafe_get_target() || shift != 0)) return false;
    // Two slots may share a storage only if neither is written.
    const auto outside = outside_.find(storage);
    const int other = outside != outside_.end() ? outside->second
                                                : slots.emplace(storage, then.slot).first->second;
    if (other != then.slot && (trace_.slots[other].written || trace_.slots[then.slot].written))
      return false;
  }
  return true;
}

bool Capture::is_stale() const {
  for (const auto& [storage, slot] : outside_) {
    if (places_[slot].storage.expired() ||
        static_cast<int64_t>(storage->nbytes()) != trace_.slots[slot].bytes) {
      return true;
    }
  }
  for (size_t i = 0; i < sightings_.size(); ++i) {
    // After a step, each tensor misses the cache.
    constexpr size_t kAhead = 6;
    sightings_[std::min(i + kAhead, sightings_.size() - 1)].prefetch();
    if (!sightings_[i].holds()) return true;
  }
  return !std::ranges::all_of(host_reads_, &HostRead::holds);
}

trace::Trace Capture::trace_for(std::span<const at::Tensor> arguments) const {
  trace::Trace trace = trace_;
  const bool shifted = std::ranges::any_of(
      arguments_, [&](const View& view) { return shift_of(view.slot, arguments) != 0; });
  for (int node = 0; shifted && node < length(trace.nodes); ++node) {
    for (const trace::Argument* tensor : trace.nodes[node].signature->tensors) {
      if (tensor->layout.numel() == 0) continue;
      trace.params[trace.nodes[node].first_param + tensor->param] +=
          shift_of(trace.slots_of(node)[tensor->tensor], arguments) / tensor->layout.item_bytes();
    }
  }
  return trace;
}

std::vector<at::Tensor> Capture::replay(std::span<const at::Tensor> arguments) const {
  static auto& replays = metrics::counter("captured_calls");
  for (const trace::SignatureRef& signature : run_by_aten_) runtime::announce(*signature);
  for (const auto& [constant, source] : uploads_) constant.copy_(source);
  trace::Trace trace = trace_for(arguments);
  std::vector<c10::Storage> storages(places_.size());
  std::vector<StateRef> states(places_.size());
  for (int slot = 0; slot < length(places_); ++slot) {
    const Place& place = places_[slot];
    if (place.kind == Place::Temporary) continue;
    if (place.kind == Place::Argument) {
      storages[slot] = arguments[place.argument].storage();
    } else {
      storages[slot] = place.kind == Place::Result ? new_storage(trace.slots[slot].bytes)
                                                   : c10::Storage(place.storage.lock());
    }
    TORCH_CHECK(storages[slot] || place.kind == Place::Kept,
                "lazuli.capture: a tensor was freed while a replay was about to read it");
    if (storages[slot]) states[slot] = StateRef::reclaim_copy(&state_of(storages[slot]));
  }
  // Autograd has to learn of the writes, in case it has saved one of these tensors.
  for (int i = 0; i < length(arguments); ++i) {
    if (trace.slots[arguments_[i].slot].written) count_write(*arguments[i].unsafeGetTensorImpl());
  }
  for (const Sighting& sighting : sightings_) {
    if (sighting.written) count_write(*sighting.tensor._unsafe_get_target());
  }
  ++replays;
  host::without_gil([&] { step::run(std::move(trace), std::move(states)); });
  return results_on(storages, arguments);
}

std::vector<at::Tensor> Capture::results_on(std::span<const c10::Storage> storages,
                                            std::span<const at::Tensor> arguments) const {
  std::vector<at::Tensor> results;
  results.reserve(results_.size());
  for (const View& view : results_) {
    const int64_t offset = view.offset + shift_of(view.slot, arguments) / view.layout.item_bytes();
    results.push_back(trace::tensor_on(storages[view.slot], view.layout, offset));
    results.back()._set_conj(view.conj);
    results.back()._set_neg(view.neg);
  }
  return results;
}

int Capture::kept() const {
  return static_cast<int>(std::ranges::count_if(places_, [](const Place& place) {
    return place.kind == Place::Kept && !place.storage.expired();
  }));
}

bool Capture::writes(const at::Tensor& tensor) const {
  for (int slot = 0; slot < length(places_); ++slot) {
    if (places_[slot].storage._unsafe_get_target() == tensor.storage().unsafeGetStorageImpl())
      return trace_.slots[slot].written;
  }
  return false;
}

bool Capture::reads_too_much() const {
  return std::ranges::any_of(host_reads_, [](const HostRead& read) { return !read.is_kept(); });
}

std::optional<uint64_t> Capture::stamp() const {
  step::end();
  uint64_t stamp = 0;
  for (int slot = 0; slot < length(places_); ++slot) {
    if (places_[slot].kind != Place::Outside) continue;
    const c10::Storage storage(places_[slot].storage.lock());
    if (!storage || trace_.slots[slot].written) return std::nullopt;
    const State& state = state_of(storage);
    if (step::shared_memory(state) || step::is_pending(state)) return std::nullopt;
    stamp = hash_mix(hash_mix(stamp, state.address), state.writes.load());
  }
  return stamp;
}

}  // namespace lazuli::device
