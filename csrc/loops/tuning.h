// Every choice of an algorithm or a tiling that shapes a program. The others only ask.
#pragma once

#include "loops/nest.h"
#include "loops/target.h"

namespace lazuli::loops {

// vectorize.cpp. The axis of a loop that vectors run along, or -1, and the cycles that it will
// take.
struct Vectorization {
  int axis = -1;
  double cost = 0;
};
Vectorization vectorize(const Nest& nest, const Target& target);

// Whether lanes this many elements apart are read as whole vectors, and then shuffled.
constexpr bool is_short_step(int64_t stride) { return stride == -1 || (stride > 1 && stride <= 4); }

// A 3x3 convolution of fp32, with one group and no stride or dilation.
struct WinogradCandidate {
  int64_t images, height, width, channels, filters;
  bool constant_filter;
  bool is_filter_grad = false;
};

struct WinogradChoice {
  int tile = 0;                  // The side of the output tile, or 0 for a direct convolution.
  bool gemm_transforms = false;  // The GEMM takes the filter as it is.
};
WinogradChoice choose_winograd(const WinogradCandidate& convolution, const Target& target);

// How many channels of a filter a task transforms at a time, or 0 if it is transformed as a whole.
int64_t winograd_chunk(int tile, int64_t rows, int64_t channels, int64_t filters,
                       const Target& target);

// How many of these tiles are transformed and multiplied at a time.
int64_t winograd_band(WinogradChoice choice, int64_t tiles, int64_t channels, int64_t filters,
                      const Target& target);

struct GemmSize {
  int64_t batches, rows, depth, columns;
  DType dtype;
  int64_t a_step = 0, b_step = 0;  // The bytes that each operand moves by, along the sum.
  int64_t even_depth = 0;          // The steps of the sum between jumps.
  int64_t batches_sharing_a = 1;
  bool a_overlaps = false;  // Its rows are windows, which share elements.
};
double gemm_cycles(const GemmSize& size, int b_element_bytes, const Target& target);

// Split-K: into how many GEMMs a deep one is cut, whose results are then added.
int64_t split_k(const GemmSize& size, const Target& target);

// Whether the left operand is first copied, so that it lies along the sum.
bool copies_left(const GemmSize& size, const Target& target);

// Whether bf16 operands are worth multiplying in pairs, if these have to be copied for that.
bool pays_to_pair(const GemmSize& size, bool copies_a, bool copies_b, bool b_is_weight,
                  const Target& target);

// Whether fp32 operands are worth rounding to 16-bit integers, where that is allowed.
bool pays_to_round(const GemmSize& size, const Target& target);

// Of flash attention. `heads` are all its batches, and `features` those of a key and its value.
struct AttentionBlocks {
  int64_t queries, keys;
};
AttentionBlocks attention_blocks(int64_t heads, int64_t queries, int64_t keys, int64_t features,
                                 DType dtype, bool is_grad, const Target& target);

// Of attention for few queries: into how many parts the keys of each of so many tasks are cut.
int64_t parts_of_keys(int64_t tasks, int64_t keys, const Target& target);

// Whether a window's operand would leave the threads' own caches.
inline bool pays_to_buffer_lines(int64_t bytes, const Target& target) {
  return bytes > target.l2_bytes * target.threads;
}
// Calling the kernels for a shorter line would take a tenth of its time.
inline int64_t shortest_buffered_line(const Target& target) { return target.l2_bytes / 128; }

// So much stays in the caches near the threads, and still gives each of them enough to do.
inline int64_t band_bytes(const Target& target) { return 4 * target.l2_bytes * target.threads; }

}  // namespace lazuli::loops
