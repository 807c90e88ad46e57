#pragma once

#include "package/format.h"

namespace lazuli::packager {

// Calls `visit(tag, part)` with all that a package stores of a value, a parent before its parts.
template <class Visit>
struct StoredParts {
  const Visit& visit;

  void member(int tag, auto& value) {
    visit(tag, value);
    if constexpr (requires { describe(*this, value); }) {
      describe(*this, value);
    } else if constexpr (requires { value.fields(); }) {
      std::apply([&](auto&... fields) { (member(0, fields), ...); }, value.fields());
    } else if constexpr (requires { value.has_value(); }) {
      if (value) member(tag, *value);
    } else if constexpr (requires {
                           requires !std::is_scalar_v<std::decay_t<decltype(value[0])>>;
                         }) {
      for (auto& item : value) member(tag, item);
    }
  }

  template <class Kind>
  void kind(int tag, auto& item) {
    if (Kind* held = std::get_if<Kind>(&item)) member(tag, *held);
  }
};

template <class Visit>
void for_each_stored(auto& value, const Visit& visit) {
  StoredParts<Visit>{visit}.member(0, value);
}

}  // namespace lazuli::packager
