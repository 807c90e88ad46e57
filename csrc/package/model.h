// A package that is ready to run, and its instances.
#pragma once

#include <lazuli.h>

#include <deque>

#include "base/lru.h"
#include "package/runnable.h"
#include "package/tensors.h"
#include "package/threads.h"

namespace lazuli::package {

// One set of shapes. The row is 0 unless the signature has a grid.
struct Shapes {
  int signature;
  int64_t row;
};

// What all instances share. It never changes.
class Model {
 public:
  // Takes the first variant that this machine can run. The crew helps to check its weights.
  Model(const std::string& path, Access access, executor::Crew& crew);

  [[nodiscard]] int default_threads() const;
  // Throws a Failure that lists the signatures.
  [[nodiscard]] Shapes shapes_of(std::span<const DLTensor> inputs) const;
  [[nodiscard]] std::vector<Port> outputs_for(Shapes shapes) const;
  // Among a signature's fixed schedules: the first that keeps all of these threads busy, or else
  // the last.
  [[nodiscard]] int schedule_for(int signature, int threads) const;
  [[nodiscard]] Runnable runnable(Shapes shapes, int schedule) const;
  // What a run takes of the pool, so that one of a new shape finds its pages touched.
  [[nodiscard]] int64_t least_workspace() const;
  // Throws a Failure if it is no language model.
  [[nodiscard]] const Language& language() const;

  [[nodiscard]] const lazuli_signature& listed(int signature) const {
    return listings_[signature].view;
  }
  [[nodiscard]] std::span<const std::vector<lazuli_range>> listed_ranges(int signature) const {
    return listings_[signature].ranges;
  }
  [[nodiscard]] const ListedStrides& listed_strides() const { return strides_; }

  const File file;
  const Variant& variant;
  std::optional<lazuli_language> listed_language;

 private:
  // A signature as the C interface shows it.
  struct Listing {
    Listing(const Signature& signature, const Grid* grid, ListedStrides& strides);

    std::vector<DLTensor> tensors;
    std::vector<const char*> names;
    std::vector<uint8_t> written;
    std::vector<std::vector<lazuli_range>> ranges;
    lazuli_signature view{};
  };

  const Code code_;
  std::vector<executor::Code> kernels_;
  std::vector<TableReader> output_shapes_, schedules_;  // For each grid.
  ListedStrides strides_;
  std::deque<Listing> listings_;
};

class Instance {
 public:
  Instance(const std::string& path, Access access);
  explicit Instance(const std::shared_ptr<const Model>& shared);

  [[nodiscard]] const std::shared_ptr<const Model>& model() const { return model_; }
  [[nodiscard]] int threads() const { return threads_; }
  void set_threads(int threads);
  void reset();
  void run(std::span<const DLTensor> inputs, std::span<const DLTensor> outputs);

  // language.cpp. The tokens are all of a text so far, and the logits those of the one after it.
  void check_prompt(std::span<const int32_t> tokens) const;
  void feed(std::span<const int32_t> tokens, std::span<float> logits);
  int32_t next_token(std::span<const int32_t> tokens, const lazuli_sampling& sampling);
  [[nodiscard]] int64_t tokens_fed() const { return fed_; }

 private:
  // These two need the mutex.
  Runnable& prepared(Shapes shapes);
  void run(Runnable& runnable, std::span<char* const> inputs, std::span<char* const> outputs);

  Threads crew_;
  const std::shared_ptr<const Model> model_;
  std::atomic<int> threads_ = model_->default_threads();
  std::mutex mutex_;
  std::vector<std::shared_ptr<char>> states_;
  Lru<std::unique_ptr<Runnable>> prepared_;
  std::vector<int32_t> cached_;  // The tokens whose keys and values the state holds.
  std::atomic<int64_t> fed_ = 0;
};

// inspect.cpp
std::string inspect(const std::string& path);

}  // namespace lazuli::package
