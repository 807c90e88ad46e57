// A convolution of unsigned bytes by signed ones, with channels innermost.
#pragma once

#include "ir/value.h"

namespace lazuli::lower {

struct ByteConvolution {
  ir::Sliding sliding;
  Dims positions;
  int64_t groups;
  ir::Value zero;  // What the input is outside its bounds.
  int64_t block;   // As ir::Coding::UnsignedBytes has it.

  [[nodiscard]] bool is_depthwise(int64_t channels) const {
    return groups > 1 && groups == channels;
  }
};

// `x` is U8 [n, channels, spatial...]. The filter's `words` are [out, kernel..., in / 4], padded to
// whole words; or if it is depthwise, [out / channels, kernel..., channels / 4]. Returns the sums
// [n, out, positions...]: F32 if it is depthwise or off the host, and otherwise I32.
ir::Value convolve_bytes(const ByteConvolution& work, ir::Value x, ir::Value words,
                         bool is_off_host);

// If both operands of a float convolution have been dequantized from bytes, as by PyTorch's
// `quantized_decomposed`, its result from those, on the host. Otherwise null.
ir::Value convolve_dequantized(ir::Value x, ir::Value filter, const ir::Sliding& sliding,
                               const Dims& positions, int64_t groups);

}  // namespace lazuli::lower
