// Takes a thread's calls into a capture, and refuses what a replay could not repeat.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>
#include <llvm/ADT/DenseSet.h>

#include <cstring>

#include "base/error.h"
#include "device/capture.h"
#include "device/device.h"
#include "observe/host.h"
#include "observe/metrics.h"
#include "runtime/routes.h"
#include "trace/invoke.h"

namespace lazuli::device {
namespace {

thread_local Recording* active_recording = nullptr;

at::Tensor generator_state() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const trace::PlainDispatch plain;
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

void set_generator_state(const at::Tensor& state) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(state);
}

bool generator_is_at(const at::Tensor& state) {
  return std::memcmp(generator_state().const_data_ptr(), state.const_data_ptr(), state.nbytes()) ==
         0;
}

constexpr const char* kDrewOnHost = "a random number is drawn on the CPU";
constexpr const char* kGeneratorMoved =
    "the random generator was set or used by the host, as by manual_seed or checkpoint, between "
    "draws on the device";

std::string obstacle_of(runtime::Ending ending) {
  using runtime::Ending;
  switch (ending.cause) {
    case Ending::HostRead: return "a host read (.item(), .cpu(), bool(), print) needs a value";
    case Ending::Collective: return "a collective needs a value";
    case Ending::CompileInput: return "a torch.compile graph needs a value";
    case Ending::Library:
    case Ending::Fallback:
      return str(ending.op->name,
                 ending.op->random && ending.op->traceable
                     ? " has a generator of its own, or operands that only ATen takes"
                     : " has to run at once, as for a data-dependent shape or a custom operator");
    default: return "the host writes a tensor";
  }
}

// A gradient or an optimizer's state is sharded only if it is not yet, and that changes no value.
trace::Trace without_shardings(const trace::Trace& trace) {
  trace::Trace rest{.slots = trace.slots};
  for (int i = 0; i < length(trace.nodes); ++i) {
    const trace::SignatureRef& call = trace.nodes[i].signature;
    if (call->op->has(trace::kShards) && call->op->in_place) continue;
    rest.nodes.push_back({call, length(rest.wiring), length(rest.params)});
    std::ranges::copy(trace.slots_of(i), std::back_inserter(rest.wiring));
    std::ranges::copy(trace.params_of(i), std::back_inserter(rest.params));
  }
  return rest;
}

}  // namespace

Recording* Recording::active() { return active_recording; }

Recording::Recording(Mode mode)
    : mode_(mode),
      unfinished_(std::make_exception_ptr(std::runtime_error(
          "lazuli.capture: this tensor has no contents, since its capture has not run"))),
      first_generator_(generator_state()),
      expected_generator_(first_generator_) {
  static auto& captures = metrics::counter("captures");
  static auto& audits = metrics::counter("audits");
  TORCH_CHECK(active_recording == nullptr, "this thread is capturing already");
  host::without_gil([] { step::end(); });
  ++(mode == Audits ? audits : captures);
  if (mode == Raises || mode == GivesUp) witness.start();
  active_recording = this;
}

Recording::~Recording() {
  leave();
  witness.stop();
}

void Recording::leave() {
  if (active_recording != this) return;
  active_recording = nullptr;
  witness.deafen();
  if (draws_) set_generator_state(first_generator_);
}

int Recording::slot_of(const c10::Storage& storage, bool is_result) {
  State& state = state_of(storage);
  const auto [entry, is_new] = slots_.try_emplace(&state, length(states_));
  if (!is_new) return entry->second;
  const bool made = is_result || (state.address >= first_address_ && !step::has_contents(state));
  states_.push_back(StateRef::reclaim_copy(&state));
  capture->trace_.slots.push_back(
      {.bytes = state.bytes, .input = !made, .sharding = state.sharding});
  capture->places_.push_back(
      {made ? Capture::Place::Temporary : Capture::Place::Outside, storage.getWeakStorageImpl()});
  if (made) {
    const std::scoped_lock lock(host::storage_mutex());
    state.error = unfinished_;
  }
  if (!made && mode_ == Graph) capture->held_.push_back(storage);
  return entry->second;
}

Capture::View Recording::view_of(const at::Tensor& tensor) {
  return {slot_of(tensor.storage()), trace::layout_of(tensor), tensor.storage_offset(),
          tensor.requires_grad(),    tensor.is_conj(),         tensor.is_neg()};
}

void Recording::add_argument(const at::Tensor& tensor) {
  if (active_recording != this) return;
  const Capture::View view = view_of(tensor);
  Capture::Place& place = capture->places_[view.slot];
  if (place.argument < 0) {
    // The calls so far have reached it in some other way.
    place.pinned = place.end > 0;
    place.kind = Capture::Place::Argument;
    place.argument = length(capture->arguments_);
  }
  capture->arguments_.push_back(view);
  witness.overlook(tensor);
}

void Recording::add(const trace::SignatureRef& signature, const step::Tensors& tensors,
                    std::span<const ir::Word> params, Small<c10::Storage, 3>& results) {
  static auto& recorded = metrics::counter("operators_recorded");
  trace::Trace& trace = capture->trace_;
  Small<int32_t, 8> slots;
  for (int i = 0; i < length(tensors); ++i) {
    const trace::Argument& argument = *signature->tensors[i];
    slots.push_back(slot_of(tensors[i]->storage()));
    const int64_t begin = params[argument.param] * argument.layout.item_bytes();
    const int64_t end = begin + argument.layout.span_bytes();
    if (begin == end) continue;
    TORCH_CHECK(end <= trace.slots[slots[i]].bytes, signature->op->name,
                ": a tensor reaches beyond its storage of ", trace.slots[slots[i]].bytes, " bytes");
    Capture::Place& place = capture->places_[slots[i]];
    place.begin = std::min(place.begin, begin);
    place.end = std::max(place.end, end);
    place.unit = std::max(place.unit, argument.layout.item_bytes());
  }
  for (const trace::Layout& layout : signature->results) {
    if (!layout.defined()) continue;
    results.push_back(new_storage(layout.span_bytes()));
    slots.push_back(slot_of(results.back(), true));
  }
  const bool watched = runtime::is_watched();
  const bool may_raise = signature->may_fail || !signature->requirements.empty();
  trace.nodes.push_back({signature, length(trace.wiring), length(trace.params),
                         watched || may_raise ? host::source(watched) : nullptr});
  trace.params.insert(trace.params.end(), params.begin(), params.end());
  trace.wiring.insert(trace.wiring.end(), slots.begin(), slots.end());
  for (int k = 0; k < length(slots); ++k)
    trace.slots[slots[k]].written |= trace.writes(length(trace.nodes) - 1, k);
  if (signature->route != trace::Route::Generated) capture->run_by_aten_.push_back(signature);
  if (mode_ != Audits) recorded.fetch_add(1, std::memory_order_relaxed);
}

at::Tensor Recording::upload(const at::Tensor& cpu) {
  active_recording = nullptr;
  const auto resume = c10::make_scope_exit([&] { active_recording = this; });
  at::Tensor constant = at::empty_like(cpu, cpu.options().device(the_device())).copy_(cpu);
  capture->held_.push_back(constant.storage());
  if (mode_ == Graph) capture->uploads_.emplace_back(constant, cpu.detach());
  return constant;
}

bool Recording::before_draw() {
  if (mode_ != Graph && !generator_is_at(expected_generator_)) {
    refuse(kGeneratorMoved, host::source(false));
    return false;
  }
  draws_ = true;
  return true;
}

// The draws are made later. Meanwhile the generator moves on, so that a return to an earlier state
// shows.
void Recording::after_draw() {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  {
    const std::scoped_lock lock(generator.mutex());
    generator.get<at::CPUGeneratorImpl>()->random();
  }
  expected_generator_ = generator_state();
}

void Recording::interrupt(runtime::Ending ending) {
  refuse(obstacle_of(ending), host::source(false));
}

void Recording::give_up(const std::string& why) {
  if (active_recording != this) return;
  // A draw on the CPU raises, whatever follows it.
  if (witness.drew) return refuse(kDrewOnHost, witness.draw_source);
  mode_ = GivesUp;
  refuse(why, nullptr);
}

void Recording::refuse(const std::string& what, const Source* source) {
  // Once the host has drawn out of turn, even this call cannot have eager's numbers.
  const bool out_of_turn = draws_ && (witness.drew || !generator_is_at(expected_generator_));
  leave();
  obstacle = str(what, source != nullptr ? ", at " + source->line : "");
  const auto forget = c10::make_scope_exit([&] { capture = nullptr; });
  if (mode_ != Graph) step::run(std::move(capture->trace_), std::exchange(states_, {}));
  TORCH_CHECK((mode_ == GivesUp || mode_ == Audits) && !out_of_turn,
              "lazuli cannot capture this call: ", obstacle,
              ". A replay runs no Python, so move that outside the capture.");
}

void Recording::stop() {
  witness.stop();
  if (active_recording != this) return;
  if (witness.drew) {
    refuse(kDrewOnHost, witness.draw_source);
  } else if (draws_ && mode_ != Graph && !generator_is_at(expected_generator_)) {
    refuse(kGeneratorMoved, nullptr);
  }
  leave();
}

bool Recording::follows(const at::Tensor& tensor) const {
  const State& state = state_of(tensor.storage());
  const auto found = slots_.find(&state);
  if (found == slots_.end()) return state.address >= first_address_ && !step::has_contents(state);
  return capture->places_[found->second].kind != Capture::Place::Outside;
}

bool Recording::repeats(const Capture& earlier, std::span<const at::Tensor> arguments) const {
  if (capture == nullptr) return false;
  const trace::Trace then = without_shardings(earlier.trace_for(arguments));
  const trace::Trace now = without_shardings(capture->trace_);
  const auto digest = [](const trace::Trace::Node& node) { return node.signature->digest; };
  if (!std::ranges::equal(then.nodes, now.nodes, {}, digest, digest) || then.params != now.params)
    return false;
  // Null for what a call makes, or uploads, for itself.
  const auto storages_of = [&](const Capture& of) {
    llvm::DenseSet<const c10::StorageImpl*> constants;
    for (const c10::Storage& held : of.held_) constants.insert(held.unsafeGetStorageImpl());
    std::vector<const c10::StorageImpl*> storages;
    for (const Capture::Place& place : of.places_) {
      const c10::StorageImpl* storage = place.storage._unsafe_get_target();
      if (place.kind == Capture::Place::Argument) {
        storage = arguments[place.argument].storage().unsafeGetStorageImpl();
      } else if (place.kind != Capture::Place::Outside || constants.contains(storage)) {
        storage = nullptr;
      }
      storages.push_back(storage);
    }
    return storages;
  };
  const auto storages_then = storages_of(earlier), storages_now = storages_of(*capture);
  std::vector<int> twins(then.slots.size(), -1);
  return std::ranges::equal(then.wiring, now.wiring, [&](int slot, int twin) {
    if (twins[slot] < 0) twins[slot] = twin;
    return twins[slot] == twin && storages_then[slot] == storages_now[twin];
  });
}

void Recording::add_result(const at::Tensor& tensor) {
  capture->results_.push_back(view_of(tensor));
  Capture::Place& place = capture->places_[capture->results_.back().slot];
  if (place.kind == Capture::Place::Temporary) place.kind = Capture::Place::Result;
  place.unit = std::max<int64_t>(place.unit, tensor.element_size());
}

// Finds what has outlived the calls, and returns the storages of the first run.
std::vector<c10::Storage> Recording::sort_out() {
  using Place = Capture::Place;
  std::vector<c10::Storage> storages(states_.size());
  for (int slot = 0; slot < length(states_); ++slot) {
    Place& place = capture->places_[slot];
    storages[slot] = c10::Storage(place.storage.lock());
    const bool made = !capture->trace_.slots[slot].input;
    if (made && states_[slot]->alive) {
      place.kind = Place::Kept;
    } else if (place.kind == Place::Result) {
      storages[slot] = new_storage(states_[slot]->bytes);
      states_[slot] = StateRef::reclaim_copy(&state_of(storages[slot]));
    }
    if (place.kind == Place::Kept || place.kind == Place::Outside)
      capture->outside_.try_emplace(place.storage._unsafe_get_target(), slot);
  }
  for (Sighting& sighting : witness.survivors()) {
    const auto found = sighting.is_on_device()
                           ? slots_.find(&state_of(sighting.tensor.lock()->storage()))
                           : slots_.end();
    if (found != slots_.end()) {
      if (!capture->trace_.slots[found->second].input) continue;
      capture->places_[found->second].pinned = true;
      sighting.written = capture->trace_.slots[found->second].written;
    }
    capture->sightings_.push_back(std::move(sighting));
  }
  capture->host_reads_ = witness.surviving_reads();
  return storages;
}

std::vector<at::Tensor> Recording::finish(std::span<const at::Tensor> arguments) {
  TORCH_CHECK(capture != nullptr, "lazuli could not capture this call: ", obstacle);
  const std::vector<c10::Storage> storages = sort_out();
  std::vector<StateRef> states = std::exchange(states_, {});
  if (mode_ != Graph) {
    host::without_gil([&] { step::run(capture->trace_, std::move(states)); });
    return capture->results_on(storages, arguments);
  }
  const std::scoped_lock lock(host::storage_mutex());
  for (const StateRef& state : states) {
    if (state->error == unfinished_) state->error = nullptr;
  }
  return {};
}

}  // namespace lazuli::device
