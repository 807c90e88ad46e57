// A package that is ready to run, and its instances.
#pragma once

#include <lazuli.h>

#include <deque>
#include <map>

#include "executor/run.h"
#include "package/file.h"
#include "package/tensors.h"
#include "package/threads.h"

namespace lazuli::package {

// What all instances share. It never changes.
class Model {
 public:
  // A schedule with what it takes from the file.
  struct Loaded {
    const Schedule& schedule;
    std::vector<executor::Code> kernels;
    std::vector<char*> weights;
  };

  // Takes the first variant that this machine can run. The crew helps to check its weights.
  Model(const std::string& path, Access access, executor::Crew& crew);

  [[nodiscard]] int default_threads() const;
  // Throws a Failure that lists the signatures.
  [[nodiscard]] int signature_for(std::span<const DLTensor> inputs) const;
  // The first that keeps all of these threads busy, or else the last.
  [[nodiscard]] const Loaded& schedule_for(int signature, int threads) const;
  [[nodiscard]] const lazuli_signature& listed(int signature) const {
    return listings_[signature].view;
  }

  [[nodiscard]] const ListedStrides& listed_strides() const { return strides_; }

  const File file;
  const Variant& variant;

 private:
  // A signature as the C interface shows it.
  struct Listing {
    Listing(const Signature& signature, ListedStrides& strides);

    std::vector<DLTensor> tensors;
    std::vector<const char*> names;
    std::vector<uint8_t> written;
    lazuli_signature view{};
  };

  const Code code_;
  std::vector<Loaded> loaded_;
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

 private:
  // A schedule's plan, split for the threads that last ran it.
  struct Split {
    plan::Plan plan;
    int threads = 0;
  };

  Threads crew_;
  const std::shared_ptr<const Model> model_;
  std::atomic<int> threads_ = model_->default_threads();
  std::mutex mutex_;
  std::vector<std::shared_ptr<char>> states_;
  std::vector<char*> plan_inputs_;
  std::map<const Schedule*, Split> splits_;
};

// inspect.cpp
std::string inspect(const std::string& path);

}  // namespace lazuli::package
