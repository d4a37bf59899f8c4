// Ops whose results are not scanned: they are finite, or garbage, or still being written. The
// ledger notes who is about to write, and looks when another op reads.
#pragma once

#include "trace/thread.h"

namespace anomaly::trace {

// For every role but Compute.
void enter_unscanned(Thread& thread, const Call& call, IValues results);

}  // namespace anomaly::trace
