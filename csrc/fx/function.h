#pragma once

#include <ATen/core/Tensor.h>
#include <llvm/ADT/STLFunctionalExtras.h>

#include "fx/template.h"
#include "fx/watch.h"
#include "runtime/trace_cache.h"

namespace lazuli::fx {

// A compiled graph, called on CPU or device tensors. Each new set of input sizes binds its template
// once; after that a call is a look-up and a run.
class Function {
 public:
  struct Input {
    View view;
    // Only a parameter or a buffer is worth keeping packed. Any other input may be refilled through
    // a pointer that was taken long ago, which nothing reveals.
    bool is_weight = false;
    bool frozen = false;  // A weight that is promised not to change.
  };
  struct Output {
    View view;
    bool on_device = false;
  };

  struct Binding {
    Words values;
    trace::Trace trace;
    // Null for a back end with memory of its own, to which each call fits the trace.
    runtime::CompiledRef compiled;
    std::vector<trace::Layout> input_layouts;
    std::vector<bool> rearranged;  // Inputs that arrive with other strides than were traced.
    std::vector<Weight> watched;   // Weights of which the executable keeps a copy.
    std::vector<int> written;
    std::vector<trace::SignatureRef> run_by_aten;
  };
  using BindingRef = std::shared_ptr<const Binding>;

  // Input i has slot i.
  Function(Template graph, std::vector<Input> inputs, std::vector<Output> outputs)
      : graph_(std::move(graph)), inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

  // `key` starts with the numbers that the graph is called with.
  BindingRef find(Words& key, std::span<const at::Tensor> tensors);
  BindingRef bind(const Words& key, std::span<const at::Tensor> tensors, Words values,
                  DimsRef unsigned_terms);

  // The caller holds the GIL. `unlocked` runs its argument without it.
  using Unlocked = llvm::function_ref<void(llvm::function_ref<void()>)>;
  Small<at::Tensor> run(const Binding& binding, std::span<const at::Tensor> tensors,
                        Unlocked unlocked) const;

 private:
  Template graph_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
  std::mutex mutex_;
  Lru<BindingRef> bindings_;
};

}  // namespace lazuli::fx
