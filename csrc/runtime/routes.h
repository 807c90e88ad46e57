#pragma once

#include "trace/signature.h"

// Nothing runs in ATen unseen: every such call passes through here.
namespace lazuli::runtime {

// Counter names are these prefixes and an operator's name.
constexpr std::string_view kFallbackPrefix = "fallback ";
constexpr std::string_view kLibraryPrefix = "library ";

// Makes fallbacks raise on this thread, until as many calls with -1 as with 1 have been made.
void add_strictness(int change);

// In strict mode, throws FallbackError. `call` names the operator and its operands.
void refuse_if_strict(const std::string& call);

// Counts a call that ATen runs, and logs the first fallback of each operator. It takes the GIL.
void count_route(trace::Route route, const std::string& name, const std::string& call);

// Both, for a call that is about to be recorded or run.
void announce(const trace::Signature& signature);

}  // namespace lazuli::runtime
