#pragma once

#include "ir/value.h"
#include "lower/lower.h"

namespace lazuli::lower {

// Gives lowerings the params of a trace, and notes what they come to assume about them.
class Params {
 public:
  Params(std::span<const ir::Word> words, const std::vector<bool>& varying,
         Assumptions& assumptions)
      : words_(words), varying_(varying), assumptions_(assumptions) {}

  [[nodiscard]] bool varies(int param) const { return param < length(varying_) && varying_[param]; }
  // Only for a choice between graphs that are both right for every value.
  [[nodiscard]] ir::Word peek(int param) const { return words_[param]; }

  ir::Word fix(int param) {
    assumptions_.fixed.emplace_back(param, words_[param]);
    return words_[param];
  }

  // The graph is then good for all values above 0, or else for this one alone.
  bool is_positive(int param) {
    if (words_[param] <= 0) return fix(param) > 0;
    assumptions_.positive.push_back(param);
    return true;
  }

  // Returns the new param.
  int add_digit(const Assumptions::Digit& digit) {
    assumptions_.digits.push_back(digit);
    return length(words_) + length(assumptions_.digits) - 1;
  }

 private:
  std::span<const ir::Word> words_;
  const std::vector<bool>& varying_;
  Assumptions& assumptions_;
};

}  // namespace lazuli::lower
