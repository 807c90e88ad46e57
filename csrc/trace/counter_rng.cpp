// Random bits as an xorshift-multiply hash of each element's position.
#include "trace/counter_rng.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randint.h>

#include <array>
#include <cmath>

namespace lazuli::trace {
namespace {

struct Mixer {
  int bits;
  uint64_t step;
  std::array<int, 3> shifts;
  std::array<uint64_t, 2> factors;
};

// Dropout takes the narrow one, since most processors have no vector multiply of 64 bits.
constexpr Mixer kMixer32{32, 1, {16, 15, 15}, {0x21F0AAAD, 0x735A2D97}};
constexpr Mixer kSplitMix64{
    64, 0x9E3779B97F4A7C15, {30, 27, 31}, {0xBF58476D1CE4E5B9, 0x94D049BB133111EB}};

}  // namespace

at::Tensor hash_positions(const at::Tensor& like, const at::Tensor& key,
                          const std::optional<at::Tensor>& second_key) {
  const Mixer& mixer = key.scalar_type() == at::kInt ? kMixer32 : kSplitMix64;
  const auto times = [](const at::Tensor& h, uint64_t factor) {
    return factor == 1 ? h : h * static_cast<int64_t>(factor);
  };
  // ATen's right shift keeps the sign.
  const auto xorshift = [&](const at::Tensor& h, int shift) {
    return h ^ (h.bitwise_right_shift(shift) & ((int64_t{1} << (mixer.bits - shift)) - 1));
  };
  at::Tensor h = at::arange(like.sym_numel(), key.options().device(like.device()));
  h = times(h.view_symint(like.sym_sizes()), mixer.step) + key;
  h = times(xorshift(h, mixer.shifts[0]), mixer.factors[0]);
  if (second_key) h = h ^ *second_key;
  h = times(xorshift(h, mixer.shifts[1]), mixer.factors[1]);
  return xorshift(h, mixer.shifts[2]);
}

at::Tensor dropout_mask(const at::Tensor& x, double p, c10::Device key_device) {
  const at::Tensor keys =
      at::randint(INT32_MAX, {2}, at::TensorOptions(at::kInt).device(key_device)).to(x.device());
  return (hash_positions(x, keys[0], keys[1]) & 0xFFFFFF) >= std::llround(p * 0x1p24);
}

}  // namespace lazuli::trace
