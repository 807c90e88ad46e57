// An instance of a language model: it feeds the tokens that its cache does not hold yet.
#include <utility>

#include "package/failure.h"
#include "package/model.h"
#include "package/sampling.h"

namespace lazuli::package {

const Language& Model::language() const {
  if (!file.index().language) {
    throw Failure(LAZULI_BAD_ARGUMENT, file.path(),
                  " is no language model: write it with lazuli.package_language_model");
  }
  return *file.index().language;
}

void Instance::check_prompt(std::span<const int32_t> tokens) const {
  const Language& language = model_->language();
  if (tokens.empty()) throw Failure(LAZULI_BAD_ARGUMENT, "a prompt needs at least one token");
  if (length(tokens) > language.context) {
    throw Failure(LAZULI_BAD_ARGUMENT, "the prompt has ", tokens.size(),
                  " tokens, and the package's context is ", language.context,
                  ": shorten it, or package the model with a larger context");
  }
  for (const int32_t token : tokens) {
    if (token < 0 || token >= language.tokens) {
      throw Failure(LAZULI_BAD_INDEX, "the token ", token, " is not in the vocabulary, of ",
                    language.tokens);
    }
  }
}

void Instance::feed(std::span<const int32_t> tokens, std::span<float> logits) {
  check_prompt(tokens);
  const std::scoped_lock lock(mutex_);
  const Language& language = model_->language();
  // The last token is always fed, for its logits.
  const auto differs = std::ranges::mismatch(cached_, tokens.first(tokens.size() - 1)).in1;
  cached_.erase(language.rewinds || differs == cached_.end() ? differs : cached_.begin(),
                cached_.end());
  cached_.reserve(language.context);
  const lazuli_range counts = model_->listed_ranges(0)[0][0];
  while (cached_.size() < tokens.size()) {
    // Nearly equal parts, since a short one reads all the weights too.
    int64_t start = std::ssize(cached_);
    const int64_t left = std::ssize(tokens) - start;
    const int64_t wanted =
        counts.step == 1 ? ceil_div(left, ceil_div(left, counts.max)) : std::min(left, counts.max);
    const int64_t row = (wanted - 1) / counts.step;
    const auto part = tokens.subspan(start, 1 + row * counts.step);
    Words ids(part.begin(), part.end());
    std::vector<int32_t> before = std::exchange(cached_, {});  // A failure leaves nothing of use.
    run(prepared({0, row}),
        std::array{reinterpret_cast<char*>(ids.data()), reinterpret_cast<char*>(&start)},
        std::array{reinterpret_cast<char*>(logits.data())});
    cached_ = std::move(before);
    cached_.insert(cached_.end(), part.begin(), part.end());
    fed_ += std::ssize(part);
  }
}

int32_t Instance::next_token(std::span<const int32_t> tokens, const lazuli_sampling& sampling) {
  check(sampling);
  std::vector<float> logits(model_->language().tokens);
  feed(tokens, logits);
  return choose_token(logits, tokens, sampling);
}

}  // namespace lazuli::package
