#include "trace/draws.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_like.h>

#include "base/dims.h"

namespace lazuli::trace {
namespace {

// The words that the Mersenne Twister gives, made a whole state at a time so that vectors can.
class Twister {
 public:
  explicit Twister(at::CPUGeneratorImpl& generator)
      : generator_(generator), data_(generator.engine().data()) {}
  Twister(const Twister&) = delete;
  Twister& operator=(const Twister&) = delete;
  ~Twister() {
    at::mt19937 engine = generator_.engine();
    engine.set_data(data_);
    generator_.set_engine(engine);
  }

  void fill(std::span<uint32_t> words) {
    while (!words.empty()) {
      if (data_.left_ == 1) twist();
      const size_t count = std::min<size_t>(words.size(), data_.left_ - 1);
      const uint32_t* state = data_.state_.data() + data_.next_;
      uint32_t* out = words.data();
      for (size_t i = 0; i < count; ++i) {
        uint32_t y = state[i] ^ state[i] >> 11;
        y ^= y << 7 & 0x9D2C5680;
        y ^= y << 15 & 0xEFC60000;
        out[i] = y ^ y >> 18;
      }
      data_.left_ -= static_cast<int>(count);
      data_.next_ += count;
      words = words.subspan(count);
    }
  }

 private:
  void twist() {
    constexpr int kN = at::MERSENNE_STATE_N, kM = at::MERSENNE_STATE_M;
    // The new state follows the old one, which makes the recurrence one plain loop.
    std::array<uint32_t, size_t{2} * kN> both;  // NOLINT(cppcoreguidelines-pro-type-member-init)
    std::ranges::copy(data_.state_, both.begin());
    uint32_t* x = both.data();
    for (int i = 0; i < kN; ++i) {
      const uint32_t y = (x[i] & at::UMASK) | (x[i + 1] & at::LMASK);
      x[i + kN] = x[i + kM] ^ y >> 1 ^ (-(y & 1) & at::MATRIX_A);
    }
    std::ranges::copy(std::span(both).last(kN), data_.state_.begin());
    data_.left_ = kN + 1;
    data_.next_ = 0;
  }

  at::CPUGeneratorImpl& generator_;
  at::mt19937_data_pod data_;  // `left_` is one more than the words that are left.
};

// Eager draws an Exp(1) for each weight, and takes the largest ratio. Its logarithms take a
// millisecond for a vocabulary, but hardly any of them can change the result.
int64_t sample_of(std::span<const float> weights, Twister& twister) {
  constexpr size_t kAtOnce = 1024;
  constexpr double kFarMoreThanRounding = 0.999;
  std::array<uint32_t, 2 * kAtOnce> words;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  size_t winner = 0;
  float best = -1;
  for (size_t start = 0; start < weights.size(); start += kAtOnce) {
    const size_t count = std::min(kAtOnce, weights.size() - start);
    twister.fill(std::span(words).first(2 * count));
    for (size_t i = 0; i < count; ++i) {
      const int64_t bits = int64_t{words[2 * i] & 0x1FFFFF} << 32 | words[2 * i + 1];
      const double fraction = static_cast<double>(bits) * 0x1p-53;
      // The draw is at least its fraction.
      if (weights[start + i] < best * kFarMoreThanRounding * fraction) continue;
      const float ratio = weights[start + i] / static_cast<float>(-std::log1p(-fraction));
      if (ratio <= best || std::isnan(best)) continue;
      best = ratio;
      winner = start + i;
    }
  }
  return static_cast<int64_t>(winner);
}

at::Tensor samples_of(const at::Tensor& weights, at::CPUGeneratorImpl& generator) {
  const int64_t choices = weights.size(-1);
  Dims sizes = to_dims(weights.sizes());
  sizes.back() = 1;
  at::Tensor samples = at::detail::empty_cpu({sizes.data(), sizes.size()}, at::kLong);
  const std::scoped_lock lock(generator.mutex_);
  Twister twister(generator);
  for (int64_t i = 0; i < samples.numel(); ++i) {
    samples.mutable_data_ptr<int64_t>()[i] =
        sample_of(std::span(weights.const_data_ptr<float>() + i * choices, choices), twister);
  }
  return samples;
}

// With MKL, some builds of PyTorch use its generator instead on some processors.
bool samples_are_eagers() {
  constexpr int64_t kTrial = 32;
  const at::Generator ours = at::detail::createCPUGenerator();
  const at::Generator eagers = ours.clone();
  const at::Tensor weights =
      at::Tensor(at::detail::empty_cpu({kTrial, kTrial}, at::kFloat)).fill_(1);
  return samples_of(weights, *ours.get<at::CPUGeneratorImpl>())
             .equal(weights.multinomial(1, false, eagers)) &&
         ours.get<at::CPUGeneratorImpl>()->random64() ==
             eagers.get<at::CPUGeneratorImpl>()->random64();
}

// Whether they are finite, none is negative, and some are positive.
bool is_distribution(std::span<const float> weights) {
  // As integers, so that vectors can do it. A weight of -0 is left to eager.
  uint32_t largest = 0;
  for (const float weight : weights) largest = std::max(largest, std::bit_cast<uint32_t>(weight));
  return largest > 0 && largest < std::bit_cast<uint32_t>(std::numeric_limits<float>::infinity());
}

bool draw_one_sample(const Operator& op, torch::jit::Stack& stack) {
  const std::span<c10::IValue> arguments = std::span(stack).last(op.parameters.size());
  if (op.returned_parameters[0] >= 0 || arguments[1].toInt() != 1) return false;
  std::optional<at::Tensor> samples =
      one_sample_each(arguments[0].toTensor(), arguments[3].toOptional<at::Generator>());
  if (!samples) return false;
  torch::jit::drop(stack, op.parameters.size());
  stack.emplace_back(std::move(*samples));
  return true;
}

// An element is 1 if the low 53 bits of two words, as a fraction, are below p.
template <class T>
void fill_mask(std::span<T> mask, double p, at::CPUGeneratorImpl& generator) {
  constexpr size_t kAtOnce = 1024;
  const auto bound = static_cast<uint64_t>(std::ceil(p * 0x1p53));
  const auto high = static_cast<uint32_t>(bound >> 32);
  const auto low = static_cast<uint32_t>(bound);
  const T one(1), zero(0);
  const std::scoped_lock lock(generator.mutex_);
  Twister twister(generator);
  std::array<uint32_t, 2 * kAtOnce> words{};
  for (size_t start = 0; start < mask.size(); start += kAtOnce) {
    const size_t count = std::min(kAtOnce, mask.size() - start);
    twister.fill(std::span(words).first(2 * count));
    const uint32_t* pairs = words.data();
    T* out = mask.data() + start;
    for (size_t i = 0; i < count; ++i) {
      const uint32_t first = pairs[2 * i] & 0x1FFFFF;
      out[i] = first < high + static_cast<uint32_t>(pairs[2 * i + 1] < low) ? one : zero;
    }
  }
}

// As for samples.
bool masks_are_eagers() {
  constexpr int64_t kTrial = 1000;
  constexpr double kChance = 0.3;
  const at::Generator ours = at::detail::createCPUGenerator();
  const at::Generator eagers = ours.clone();
  const at::Tensor mask = at::detail::empty_cpu({kTrial}, at::kFloat);
  fill_mask(std::span(mask.mutable_data_ptr<float>(), kTrial), kChance,
            *ours.get<at::CPUGeneratorImpl>());
  return mask.equal(at::empty_like(mask).bernoulli_(kChance, eagers)) &&
         ours.get<at::CPUGeneratorImpl>()->random64() ==
             eagers.get<at::CPUGeneratorImpl>()->random64();
}

// Eager calls the generator for each element of dropout's mask.
bool draw_mask(const Operator& op, torch::jit::Stack& stack) {
  // Fewer take less time than copying the generator's state does.
  constexpr int64_t kFewestElements = 512;
  const std::span<c10::IValue> arguments = std::span(stack).last(op.parameters.size());
  if (!op.in_place || !arguments[1].isDouble() || !arguments[2].isNone()) return false;
  const at::Tensor& mask = arguments[0].toTensor();
  const double p = arguments[1].toDouble();
  if (!(p >= 0 && p <= 1) || !mask.is_cpu() || mask.numel() < kFewestElements ||
      !mask.is_non_overlapping_and_dense() || mask.is_neg())
    return false;
  static const bool is_right = masks_are_eagers();
  const auto fill = [&]<class T>(T /*type*/) {
    if (!is_right || mask.scalar_type() != c10::CppTypeToScalarType<T>::value) return false;
    fill_mask(std::span(mask.mutable_data_ptr<T>(), mask.numel()), p,
              *at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>());
    return true;
  };
  if (!(fill(float()) || fill(bool()) || fill(at::BFloat16()) || fill(at::Half()))) return false;
  torch::jit::drop(stack, op.parameters.size() - 1);
  return true;
}

}  // namespace

std::optional<at::Tensor> one_sample_each(const at::Tensor& weights,
                                          const std::optional<at::Generator>& generator) {
  constexpr int64_t kMostChoicesOfEager = 1 << 24;
  if (!weights.is_cpu() || weights.scalar_type() != at::kFloat || weights.dim() < 1 ||
      weights.dim() > 2 || !weights.is_contiguous() || weights.is_neg() || weights.numel() == 0 ||
      weights.size(-1) > kMostChoicesOfEager)
    return std::nullopt;
  const std::span all(weights.const_data_ptr<float>(), weights.numel());
  for (int64_t start = 0; start < weights.numel(); start += weights.size(-1)) {
    if (!is_distribution(all.subspan(start, weights.size(-1)))) return std::nullopt;
  }
  static const bool is_right = samples_are_eagers();
  if (!is_right) return std::nullopt;
  return samples_of(weights, *at::get_generator_or_default<at::CPUGeneratorImpl>(
                                 generator, at::detail::getDefaultCPUGenerator()));
}

bool draw_faster(const Operator& op, torch::jit::Stack& stack) {
  if (!op.random) return false;
  return op.family == "bernoulli" ? draw_mask(op, stack)
                                  : op.family == "multinomial" && draw_one_sample(op, stack);
}

}  // namespace lazuli::trace
