#pragma once

#include "package/format.h"

namespace lazuli::package {

// The code of a package of format 1, in today's form. Throws Malformed.
Code read_format_1(std::string_view bytes);

}  // namespace lazuli::package
