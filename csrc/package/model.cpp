#include "package/model.h"

#include <sys/mman.h>

#include <cstring>

#include "package/failure.h"
#include "package/processor.h"
#include "plan/split.h"

namespace lazuli::package {
namespace {

const Variant& best_variant(const File& file) {
  std::vector<std::string> reasons;
  for (const Variant& variant : file.index().variants) {
    const std::string lacking = lacking_for(variant);
    if (lacking.empty()) return variant;
    reasons.push_back(variant.name + " needs " + lacking);
  }
  throw Failure(LAZULI_UNSUPPORTED, "this processor can run no target of ", file.path(), ": ",
                join(reasons, "; "), ". Package it with other targets");
}

// Pages of its own, so that the part of a cache that is not yet in use takes no memory.
std::shared_ptr<char> zeros(int64_t bytes) {
  const size_t size = std::max<int64_t>(bytes, 1);
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) throw Failure(LAZULI_NO_MEMORY, "cannot allocate ", bytes, " bytes");
  return {static_cast<char*>(start), [size](char* data) { munmap(data, size); }};
}

}  // namespace

Model::Listing::Listing(const Signature& signature, ListedStrides& strides) {
  for (const auto* ports : {&signature.inputs, &signature.outputs}) {
    for (const Port& port : *ports) {
      tensors.push_back(strides.tensor_for(port));
      names.push_back(port.name.c_str());
      written.push_back(port.written ? 1 : 0);
    }
  }
  const int inputs = length(signature.inputs);
  view = {inputs,       length(signature.outputs), tensors.data(), tensors.data() + inputs,
          names.data(), names.data() + inputs,     written.data(), signature.structure.c_str()};
}

Model::Model(const std::string& path, Access access, executor::Crew& crew)
    : file(path, access), variant(best_variant(file)), code_(file.code(variant)) {
  file.check_data(code_, crew, default_threads());
  file.close();
  std::vector<executor::Code> kernels(code_.images.size());
  std::ranges::transform(code_.images, kernels.begin(), executor::load);
  for (const Schedule& schedule : code_.schedules) {
    Loaded& loaded = loaded_.emplace_back(Loaded{schedule});
    for (const int32_t kernel : schedule.kernels) loaded.kernels.push_back(kernels[kernel]);
    for (const int32_t blob : schedule.weights)
      loaded.weights.push_back(const_cast<char*>(file.data(blob)));
  }
  for (const Signature& signature : file.index().signatures)
    listings_.emplace_back(signature, strides_);
}

int Model::default_threads() const { return std::min(file.index().threads, usable_cores()); }

int Model::signature_for(std::span<const DLTensor> inputs) const {
  const std::vector<Signature>& signatures = file.index().signatures;
  for (int i = 0; i < length(signatures); ++i) {
    if (fit(inputs, signatures[i].inputs)) return i;
  }
  std::string taken;
  for (const Signature& signature : signatures) taken += "\n  " + text_of(signature.inputs);
  throw Failure(LAZULI_BAD_ARGUMENT, "the package was not compiled for ", text_of(inputs),
                ". It takes:", taken);
}

const Model::Loaded& Model::schedule_for(int signature, int threads) const {
  const Loaded* best = nullptr;
  for (const Loaded& loaded : loaded_) {
    if (loaded.schedule.signature != signature) continue;
    if (best == nullptr || best->schedule.threads < threads) best = &loaded;
  }
  return *best;
}

Instance::Instance(const std::string& path, Access access)
    : model_(std::make_shared<Model>(path, access, crew_)) {
  reset();
}

Instance::Instance(const std::shared_ptr<const Model>& shared) : model_(shared) { reset(); }

void Instance::set_threads(int threads) {
  if (threads < 1 || threads > kMostThreads)
    throw Failure(LAZULI_BAD_ARGUMENT, "threads must be from 1 to ", kMostThreads, ", not ",
                  threads);
  threads_ = threads;
}

void Instance::reset() {
  std::vector<std::shared_ptr<char>> fresh;
  for (const State& state : model_->file.index().states) {
    fresh.push_back(zeros(state.bytes));
    if (state.blob >= 0)
      std::memcpy(fresh.back().get(), model_->file.data(state.blob), state.bytes);
  }
  const std::scoped_lock lock(mutex_);
  states_ = std::move(fresh);
}

void Instance::run(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs) {
  const int number = model_->signature_for(inputs);
  const Signature& signature = model_->file.index().signatures[number];
  if (!fit(outputs, signature.outputs)) {
    throw Failure(LAZULI_BAD_ARGUMENT, "for these inputs the outputs are ",
                  text_of(signature.outputs), ", not ", text_of(outputs));
  }
  const std::vector<Dense> given =
      dense_arguments(inputs, outputs, signature, model_->listed_strides());

  const int threads = threads_;
  const Model::Loaded& loaded = model_->schedule_for(number, threads);
  const Schedule& schedule = loaded.schedule;
  const auto address = [&](const Binding& binding) {
    switch (binding.kind) {
      case Binding::Input: return given[binding.index].data();
      case Binding::Output: return given[inputs.size() + binding.index].data();
      case Binding::State: return states_[binding.index].get();
      case Binding::Constant: return const_cast<char*>(model_->file.data(binding.index));
      default: return static_cast<char*>(nullptr);
    }
  };
  const std::scoped_lock lock(mutex_);
  plan_inputs_.resize(schedule.inputs.size());
  std::ranges::transform(schedule.inputs, plan_inputs_.begin(), address);
  std::vector<char*> plan_outputs(schedule.outputs.size());
  std::ranges::transform(schedule.outputs, plan_outputs.begin(), address);

  Split& split = splits_[&schedule];
  if (split.threads == 0) split.plan = schedule.plan;
  if (split.threads != threads) plan::split(split.plan, split.threads = threads);

  executor::Arguments arguments{crew_,
                                plan_inputs_,
                                plan_outputs,
                                signature.params,
                                std::min(threads, split.plan.threads),
                                loaded.weights};
  int failed = 0;
  arguments.on_failure = [&](int launch) { failed = launch; };
  if (!executor::run(split.plan, loaded.kernels, arguments)) {
    throw Failure(LAZULI_BAD_INDEX, "an index or another operand is out of range in ",
                  split.plan.names.at(failed));
  }
  for (const Dense& tensor : given) tensor.copy_out();
}

}  // namespace lazuli::package
