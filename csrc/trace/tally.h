// Scans that go into no ledger, for Guard. They work whether the mode is on or off.
#pragma once

#include "scan/bits.h"
#include "torch_compat.h"

namespace anomaly::trace {

// One tally for each tensor, of any kind, with one launch and one host read for each device. Where
// a device's scan does not count, a count is 0 or 1. May take the GIL.
std::vector<scan::Tally> tally(c10::ArrayRef<at::Tensor> tensors);

}  // namespace anomaly::trace
