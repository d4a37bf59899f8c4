// Ops whose results are not scanned: they are finite, or garbage, or still being written. The
// ledger notes who is about to write, and looks when another op reads.
#pragma once

#include "trace/thread.h"

namespace anomaly::trace {

// Whether the op is a copy whose result cannot be scanned now: of a storage's bytes, as deepcopy
// makes, or from a device to the CPU without waiting.
bool is_transfer(const Call& call, IValues results);

// For such a copy, and for every role but Compute.
void enter_unscanned(Thread& thread, const Call& call, IValues results);

}  // namespace anomaly::trace
