#pragma once

#include "ir/graph.h"
#include "trace/trace.h"

namespace lazuli::lower {

// What a graph assumes about the params of its trace.
struct Assumptions {
  // One digit of a varying offset: a start in one dimension, which the graph takes as a new param.
  struct Digit {
    int param;
    int64_t unit;
    int64_t radix;  // 0 for the leading digit.
    int64_t most;
  };
  std::vector<std::pair<int, ir::Word>> fixed;
  std::vector<int> positive;
  std::vector<Digit> digits;

  [[nodiscard]] bool hold(std::span<const ir::Word> params) const;
  void append_digits(std::vector<ir::Word>& params) const;
};

struct Lowered {
  ir::Graph graph;  // Its inputs are numbered as the trace's slots.
  std::vector<int> output_slots;
  Assumptions assumptions;
  ir::Shardings shardings;
};

// Where a graph will run, which decides what is left to ATen.
enum class Venue : uint8_t {
  Host,
  Package,  // It has no ATen, not even for calls that ATen runs faster.
  OffHost,  // A back end to which a library call is a round trip.
  Cuda,     // Such a one on an NVIDIA GPU.
  Cudnn,    // The same, with cuDNN's attention.
};

// Turns reads and writes of storages into a pure graph. `varying` marks params that have been seen
// to change; it may be empty.
Lowered lower(const trace::Trace& trace, const std::vector<bool>& varying, Venue venue);

// Whether a call becomes primitives, and is not handed to ATen.
bool is_lowered(const trace::Signature& signature, Venue venue);

bool goes_to_cudnn(const trace::Signature& signature);

// Fills in a signature's route, its requirements, and whether it may fail.
void classify(trace::Signature& signature);

bool has_lowering(const std::string& family);
// For tests of the checks against silent fallbacks. It affects signatures not yet seen.
void set_lowering_enabled(const std::string& family, bool enabled);

}  // namespace lazuli::lower
