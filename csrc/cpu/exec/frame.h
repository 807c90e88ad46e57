#pragma once

#include "cpu/exec/team.h"
#include "cpu/kernel_cache.h"
#include "cpu/plan/program.h"
#include "ir/executable.h"

namespace lazuli::cpu {

// The memory of one run.
struct Frame {
  const ir::Invocation& invocation;
  const KernelSet& kernels;
  char* arena;
  char* scratch;
  int64_t scratch_bytes;  // For each thread.

  [[nodiscard]] char* scratch_of(int thread) const { return scratch + thread * scratch_bytes; }
};

// Where an access starts, once the memory of a run is known.
class Place {
 public:
  Place(const Access& access, const Program& program);

  // For kCounter, the first position; for kAccumulator and kPanel, an offset.
  [[nodiscard]] int64_t resolve(const Frame& frame) const {
    int64_t address = offset_;
    for (const auto& [param, bytes] : moves_) address += frame.invocation.params[param] * bytes;
    const void* base = nullptr;
    switch (home_) {
      case Buffer::Arena: base = frame.arena; break;
      case Buffer::Input: base = frame.invocation.inputs[position_].data; break;
      case Buffer::Output: base = frame.invocation.outputs[position_]; break;
      default: base = is_params_ ? frame.invocation.params.data() : nullptr;
    }
    return address + reinterpret_cast<int64_t>(base);
  }
  [[nodiscard]] char* pointer(const Frame& frame) const { return as_pointer(resolve(frame)); }

  // Kernels take addresses and counters alike as numbers.
  static char* as_pointer(int64_t address) { return std::bit_cast<char*>(address); }

  bool operator==(const Place&) const = default;

 private:
  Buffer::Home home_ = Buffer::Nowhere;
  bool is_params_ = false;
  int32_t position_ = 0;
  int64_t offset_ = 0;
  Small<std::pair<int64_t, int64_t>, 0> moves_;
};

inline int64_t element_bytes(const Access& access) {
  return access.buffer == kCounter ? 1 : size_of(access.dtype);
}

inline Place::Place(const Access& access, const Program& program)
    : is_params_(access.buffer == kParams), offset_(access.offset * element_bytes(access)) {
  for (const auto& [param, stride] : access.moves) {
    moves_.emplace_back(param, stride * element_bytes(access));
  }
  if (access.buffer < 0) return;
  const Buffer& buffer = program.buffers[access.buffer];
  home_ = buffer.home;
  if (home_ == Buffer::Arena) {
    offset_ += buffer.position;
  } else {
    position_ = static_cast<int32_t>(buffer.position);
  }
}

// A step that is ready to run.
class Launch {
 public:
  virtual ~Launch() = default;
  // Returns false if the run has failed.
  virtual bool run(const Frame& frame, Team& team) const = 0;

  int64_t scratch_bytes = 0;
  bool parallel = false;  // Whether it has enough work for more than one thread.
  int derives_from = -1;  // The input whose packed form it keeps, if any.
  double flops = 0;
  double traffic = 0;  // Bytes of its operands and results.
};

std::unique_ptr<Launch> make_loop_launch(const Step& step, const Program& program,
                                         KernelSet& kernels);
std::unique_ptr<Launch> make_product_launch(const Step& step, const Program& program,
                                            KernelSet& kernels);

}  // namespace lazuli::cpu
