#pragma once

namespace lazuli {

// From now on, an AMX instruction that the processor refuses runs in software. What AMX itself
// would refuse still ends the process.
void emulate_amx();

}  // namespace lazuli
