#pragma once

#include <stdexcept>

#include "base/text.h"

namespace lazuli {

// A bug of ours, as opposed to a mistake in the user's program.
struct InternalError : std::logic_error {
  using std::logic_error::logic_error;
};

struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void internal_error(const Parts&... parts) {
  throw InternalError(str("lazuli internal error (please report it): ", parts...));
}

}  // namespace lazuli

#define LAZULI_ASSERT(condition) \
  ((condition) ? void() : ::lazuli::internal_error(__FILE_NAME__, ":", __LINE__, ": " #condition))
