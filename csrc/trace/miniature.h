// A call with small sizes standing in for its large ones, so that a probe of it costs next to
// nothing. The operator's facts say which sizes may shrink.
#pragma once

#include <map>

#include "trace/signature.h"

namespace lazuli::trace {

class Miniature {
 public:
  // Empty if the operator or a layout allows none, or if the call is small already.
  static std::optional<Miniature> of(const Signature& call);
  static bool may_shrink(const Operator& op);

  // The real call's result, from the miniature's.
  [[nodiscard]] std::optional<Layout> grow(const Layout& result) const;

  // Equal for miniatures that eager cannot tell apart, but by the values of their numbers.
  [[nodiscard]] Words key() const;

  std::vector<Argument> arguments;
  std::vector<Layout> layouts;  // Of the tensors.

 private:
  explicit Miniature(const Signature& call) : arguments(call.arguments), call_(&call) {}

  [[nodiscard]] bool is_kept(int dim, int rank) const;
  [[nodiscard]] Dims shrunk(Dims sizes) const;
  [[nodiscard]] int64_t joined_size(int dim, int rank) const;

  const Signature* call_;
  std::map<int64_t, int64_t> small_, large_;  // Each size's stand-in, and the reverse.
};

}  // namespace lazuli::trace
