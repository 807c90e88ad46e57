// Every choice that follows from the number of threads of a run. A package makes them as it runs.
#pragma once

#include "plan/plan.h"

namespace lazuli::plan {

// How many of these threads the work pays for.
int threads_for(double cycles, int threads);

// Into how many pieces each of some equal tasks is cut, to give the threads even shares.
int64_t pieces_to_even_out(int64_t tasks, int64_t threads);

// Gives each launch its threads and its tasks, and finds the scratch memory that those need. No
// result depends on it, and it may be done again for another number.
void split(Plan& plan, int threads);

}  // namespace lazuli::plan
