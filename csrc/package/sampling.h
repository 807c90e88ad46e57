// Chooses a language model's next token.
#pragma once

#include <lazuli.h>

#include <span>

namespace lazuli::package {

// Throws a Failure for an option that is out of range.
void check(const lazuli_sampling& sampling);

// The draw follows from the seed and the number of tokens so far, so no generator has to be kept.
// It overwrites the logits.
int32_t choose_token(std::span<float> logits, std::span<const int32_t> tokens,
                     const lazuli_sampling& sampling);

}  // namespace lazuli::package
