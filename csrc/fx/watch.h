#pragma once

#include <ATen/core/Tensor.h>

#include <span>

#include "base/derived.h"
#include "base/dims.h"

// Lets packed weights be kept for CPU tensors, whose version counters miss writes through `.data`.
// A storage's write hook tells of its next mutable access, and changes nothing else.
namespace lazuli::fx {

struct Weight {
  int input;
  bool frozen;  // It is promised not to change.
};

// For each weight among a call's inputs, what has been derived from its CPU storage since it was
// last written; all compiled functions share it. Null if a write could go unseen, unless it is
// frozen. The caller holds the GIL, and no reference to an input but Python's and the one in
// `inputs`.
Small<std::shared_ptr<Derived>, 0> watch(std::span<const at::Tensor> inputs,
                                         std::span<const Weight> weights);

// Whether the access that this thread is making gives an address to code that may keep it.
inline bool (*hands_out_address)() = [] { return false; };

// safetensors and `torch.load(mmap=True)` give slices of a mapped storage. PyTorch has no name for
// the deleter that marks a slice, so it is learnt from one.
void recognize_slices(const c10::Storage& example);

// Frees what was derived from storages that no longer exist.
void forget_dead_storages();

}  // namespace lazuli::fx
