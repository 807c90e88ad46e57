#include "package/model.h"

#include <sys/mman.h>

#include <cstring>

#include "package/failure.h"
#include "package/grid.h"
#include "package/processor.h"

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

Model::Listing::Listing(const Signature& signature, const Grid* grid, ListedStrides& strides) {
  for (const auto* ports : {&signature.inputs, &signature.outputs}) {
    for (const Port& port : *ports) {
      tensors.push_back(strides.tensor_for(port));
      names.push_back(port.name.c_str());
      written.push_back(port.written ? 1 : 0);
    }
  }
  const int inputs = length(signature.inputs);
  for (int i = 0; i < inputs; ++i) {
    const Words& shape = signature.inputs[i].shape;
    std::vector<lazuli_range>& own = ranges.emplace_back();
    own.reserve(shape.size() + 1);  // So that even a scalar's has an address.
    for (int dim = 0; dim < length(shape); ++dim) {
      own.push_back(grid != nullptr ? range_of(*grid, grid->inputs[i][dim])
                                    : lazuli_range{shape[dim], shape[dim], 1, nullptr});
    }
  }
  view = {inputs,       length(signature.outputs), tensors.data(), tensors.data() + inputs,
          names.data(), names.data() + inputs,     written.data(), signature.structure.c_str()};
}

Model::Model(const std::string& path, Access access, executor::Crew& crew)
    : file(path, access), variant(best_variant(file)), code_(file.code(variant)) {
  file.check_data(code_, crew, default_threads());
  file.close();
  for (const plan::Image& image : code_.images) kernels_.push_back(executor::load(image));
  const Index& index = file.index();
  for (int i = 0; i < length(index.grids); ++i) {
    output_shapes_.push_back(file.table(index.grids[i].output_shapes, index.grids[i]));
    schedules_.push_back(file.table(code_.tables[i], index.grids[i]));
  }
  for (const Signature& signature : index.signatures)
    listings_.emplace_back(signature, signature.grid < 0 ? nullptr : &index.grids[signature.grid],
                           strides_);
  if (const auto& language = index.language) {
    listed_language = {language->context, language->tokens, length(language->stops),
                       language->stops.data()};
  }
}

int Model::default_threads() const { return std::min(file.index().threads, usable_cores()); }

Shapes Model::shapes_of(std::span<const DLTensor> inputs) const {
  const Index& index = file.index();
  std::optional<Shapes> found;
  for (int i = 0; i < length(index.signatures); ++i) {
    const Signature& signature = index.signatures[i];
    const auto row = signature.grid < 0
                         ? std::optional<int64_t>()
                         : row_for(index.grids[signature.grid], signature.inputs, inputs);
    // Examples may share a grid, and each is still the signature of its own shapes.
    if (fit(inputs, signature.inputs) && (row || signature.grid < 0)) return {i, row.value_or(0)};
    if (row && !found) found = {i, *row};
  }
  if (found) return *found;
  std::vector<std::string> taken;
  for (const Signature& signature : index.signatures) {
    std::string text = signature.grid < 0 ? text_of(signature.inputs)
                                          : text_of(index.grids[signature.grid], signature.inputs);
    if (!contains(taken, text)) taken.push_back(std::move(text));
  }
  throw Failure(LAZULI_BAD_ARGUMENT, "the package was not compiled for ", text_of(inputs),
                ". It takes:\n  ", join(taken, "\n  "));
}

std::vector<Port> Model::outputs_for(Shapes shapes) const {
  const Signature& signature = file.index().signatures[shapes.signature];
  if (signature.grid < 0) return signature.outputs;
  return file.outputs(output_shapes_[signature.grid], shapes.row, shapes.signature);
}

int Model::schedule_for(int signature, int threads) const {
  int best = -1;
  for (int i = 0; i < length(code_.schedules); ++i) {
    if (code_.schedules[i].signature != signature) continue;
    if (best < 0 || code_.schedules[best].threads < threads) best = i;
  }
  return best;
}

Runnable Model::runnable(Shapes shapes, int schedule) const {
  const int grid = file.index().signatures[shapes.signature].grid;
  return {grid < 0 ? code_.schedules[schedule]
                   : file.schedule(schedules_[grid], shapes.row, shapes.signature, code_),
          file, kernels_};
}

int64_t Model::least_workspace() const {
  // Pages that no run touches cost nothing, but the pool counts them against a container's limit.
  constexpr int64_t kMostBytes = 128 << 20;
  // More than nearly any plan's threads take for their scratch memory.
  constexpr int64_t kScratchBytes = 1 << 20;
  return schedules_.empty() ? 0 : std::min(code_.working_bytes + kScratchBytes, kMostBytes);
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
  cached_.clear();
}

Runnable& Instance::prepared(Shapes shapes) {
  // Beside those of the examples. Each takes about a kilobyte a launch, and reading it again about
  // a microsecond.
  constexpr size_t kRowsKept = 8;
  const int schedule = model_->schedule_for(shapes.signature, threads_);
  const std::array<int64_t, 3> key{shapes.signature, shapes.row, schedule};
  if (const auto* found = prepared_.find(key)) return **found;
  prepared_.trim(model_->file.index().signatures.size() + kRowsKept - 1);
  return *prepared_.put(key, std::make_unique<Runnable>(model_->runnable(shapes, schedule)));
}

void Instance::run(Runnable& runnable, std::span<char* const> inputs,
                   std::span<char* const> outputs) {
  runnable.run({model_->file, states_, crew_, threads_}, inputs, outputs,
               model_->least_workspace());
}

void Instance::run(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs) {
  const Shapes shapes = model_->shapes_of(inputs);
  std::vector<Port> input_ports = model_->file.index().signatures[shapes.signature].inputs;
  for (int i = 0; i < length(inputs); ++i)
    std::copy_n(inputs[i].shape, inputs[i].ndim, input_ports[i].shape.begin());
  const std::vector<Port> output_ports = model_->outputs_for(shapes);
  if (!fit(outputs, output_ports)) {
    throw Failure(LAZULI_BAD_ARGUMENT, "for these inputs the outputs are ", text_of(output_ports),
                  ", not ", text_of(outputs));
  }
  const std::vector<Dense> given =
      dense_arguments(inputs, outputs, input_ports, output_ports, model_->listed_strides());
  std::vector<char*> addresses(given.size());
  std::ranges::transform(given, addresses.begin(), &Dense::data);

  const std::scoped_lock lock(mutex_);
  cached_.clear();  // The run may write any part of a language model's cache.
  run(prepared(shapes), std::span(addresses).first(inputs.size()),
      std::span(addresses).subspan(inputs.size()));
  for (const Dense& tensor : given) tensor.copy_out();
}

}  // namespace lazuli::package
