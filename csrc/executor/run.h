// The executor. It does what a plan says and decides nothing, and needs neither LLVM nor PyTorch.
#pragma once

#include <functional>
#include <memory>

#include "executor/team.h"
#include "plan/plan.h"

namespace lazuli::executor {

// A kernel's entry. Its machine code is unmapped with the last reference.
using Code = std::shared_ptr<void>;

// Throws OutOfMemory, and std::runtime_error if the C library lacks an import.
Code load(const plan::Image& image);
// Whether kernels that are loaded in this process can import SLEEF's functions. PyTorch exports
// only the widths that its own kernels use.
bool has_vector_math(int vector_bytes);

struct Arguments {
  Crew& crew;
  std::span<char* const> inputs, outputs;
  std::span<const int64_t> params;
  int threads = 1;  // Any number runs any plan, at its best speed if it is the one split for.
  std::span<char* const> weights;  // The panels of each, or null if it has not been packed.
  // Does a plan::Call, and returns whether it succeeded.
  std::function<bool(int number, std::span<char* const> operands, std::span<char* const> results)>
      call;
  // If given, it is called on the calling thread to run each launch.
  std::function<void(int launch, const std::function<void()>& run)> around;
  // If given, it hears which launch failed the run.
  std::function<void(int launch)> on_failure;
  char* workspace = nullptr;  // Of `workspace_bytes`. If it is null, the run takes its own.
};

// The arena, and each thread's counters and scratch memory.
int64_t workspace_bytes(const plan::Plan& plan, int threads);

// Writes all panels of a weight.
void pack(const plan::Packing& packing, std::span<const Code> kernels, const Arguments& arguments,
          char* to);

// Returns false if a check or a call failed. All memory is taken before the first launch, so then,
// and after OutOfMemory, no input has been overwritten.
[[nodiscard]] bool run(const plan::Plan& plan, std::span<const Code> kernels,
                       const Arguments& arguments);

}  // namespace lazuli::executor
