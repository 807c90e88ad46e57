// The options mean what they do in Transformers, and apply in the same order.
#include "package/sampling.h"

#include <cmath>

#include "base/numbers.h"
#include "package/failure.h"

namespace lazuli::package {
namespace {

struct Candidate {
  float weight;  // Its chance, as a share of the greatest.
  int32_t token;

  bool operator<(const Candidate& other) const {
    return weight != other.weight ? weight > other.weight : token < other.token;
  }
};

// In [0, 1): that output of SplitMix64. The seed is mixed first, so near ones share no outputs.
double uniform(uint64_t seed, uint64_t position) {
  const auto mix = [](uint64_t x) {
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  };
  return static_cast<double>(mix(mix(seed) + position * 0x9E3779B97F4A7C15) >> 11) * 0x1p-53;
}

void penalize(std::span<float> logits, std::span<const int32_t> tokens, float penalty) {
  std::vector<bool> seen(logits.size());
  for (const int32_t token : tokens) {
    if (seen[token]) continue;
    seen[token] = true;
    logits[token] = logits[token] < 0 ? logits[token] * penalty : logits[token] / penalty;
  }
}

double total_of(std::span<const Candidate> candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Leaves the fewest of the likeliest whose chances add up to `share`.
void keep_nucleus(std::vector<Candidate>& candidates, double share) {
  const double total = total_of(candidates);
  // Those below this add up to less than is dropped, and need no sorting.
  const double least = (1 - share) * total / static_cast<double>(candidates.size());
  std::erase_if(candidates, [&](const Candidate& c) { return c.weight < std::min(least, 1.0); });
  std::sort(candidates.begin(), candidates.end());
  size_t kept = 0;
  for (double sum = 0; kept < candidates.size() && sum < share * total;)
    sum += candidates[kept++].weight;
  candidates.resize(kept);
}

}  // namespace

void check(const lazuli_sampling& sampling) {
  const auto require = [](bool holds, const char* rule, auto value) {
    if (!holds) throw Failure(LAZULI_BAD_ARGUMENT, rule, ", not ", value);
  };
  const auto is_size = [](float x) { return x >= 0 && std::isfinite(x); };
  require(is_size(sampling.temperature), "temperature must be 0 or more", sampling.temperature);
  require(sampling.top_k >= 0, "top_k must be 0 or more", sampling.top_k);
  require(sampling.top_p >= 0 && sampling.top_p <= 1, "top_p must be from 0 to 1", sampling.top_p);
  require(is_size(sampling.repetition_penalty), "repetition_penalty must be 0 or more",
          sampling.repetition_penalty);
}

int32_t choose_token(std::span<float> logits, std::span<const int32_t> tokens,
                     const lazuli_sampling& sampling) {
  if (sampling.repetition_penalty != 0 && sampling.repetition_penalty != 1)
    penalize(logits, tokens, sampling.repetition_penalty);
  int32_t best = 0;
  float peak = -INFINITY;
  for (int32_t token = 0; token < length(logits); ++token) {
    if (logits[token] <= peak) continue;
    best = token;
    peak = logits[token];
    if (std::isnan(peak)) break;
  }
  if (!std::isfinite(peak)) throw Failure(LAZULI_BAD_INDEX, "the model's logits are not finite");
  if (sampling.temperature == 0) return best;

  std::vector<Candidate> candidates(logits.size());
  for (int32_t token = 0; token < length(logits); ++token)
    candidates[token] = {logits[token], token};
  if (sampling.top_k > 0 && sampling.top_k < length(candidates)) {
    std::partial_sort(candidates.begin(), candidates.begin() + sampling.top_k, candidates.end());
    candidates.resize(sampling.top_k);
  }
  for (Candidate& candidate : candidates)
    candidate.weight = std::exp((candidate.weight - peak) / sampling.temperature);
  if (sampling.top_p > 0 && sampling.top_p < 1) keep_nucleus(candidates, sampling.top_p);
  double left = uniform(sampling.seed, tokens.size()) * total_of(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return best;
}

}  // namespace lazuli::package
