// What an op did to memory, entered in the ledger. A small, healthy op on the CPU costs one scan of
// its result and takes no lock: its inputs are looked at only if the result needs explaining.
#pragma once

#include "trace/thread.h"

namespace anomaly::trace {

// At the start of an op that writes to its inputs.
void read_before_overwrite(Call& call);

// At its end. If it `made_nodes`, returns the suspects that could spoil their results.
Sources enter_effects(Thread& thread, const Call& call, IValues results, bool made_nodes);

}  // namespace anomaly::trace
