// What the back end that the settings name runs on, and what PyTorch's settings allow there.
#pragma once

#include "lower/lower.h"
#include "stablehlo/emit.h"

namespace lazuli::runtime {

// Whether it keeps arrays in memory of its own.
bool backend_has_own_memory();

// With XLA, the first call starts its client, and takes the GIL.
lower::Venue venue();
// For XLA on a platform: "cpu", "cuda" or "tpu".
lower::Venue venue_of(const std::string& platform);
// For tests: XLA is given the programs of this platform, or of its own if that is empty.
void assume_platform(const std::string& platform);

bool is_on_xlas_cpu();

// Whether random numbers are hashed in the step, and are not eager's.
bool draws_by_counter();

stablehlo::Options precisions(lower::Venue venue);

// Whether cuDNN gives the results of the spelled-out form, for each call of the trace that it is
// to run. Each kind of call is tried once, and a failure is logged.
bool cudnn_agrees(const trace::Trace& trace);

}  // namespace lazuli::runtime
