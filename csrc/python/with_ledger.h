// How a call from Python uses the ledger.
#pragma once

#include "python/tensors.h"
#include "trace/failure.h"
#include "trace/ledger.h"

namespace anomaly::python {

// Runs `work` on the open ledger, without the GIL. If it fails, the result is empty.
template <typename Work>
auto with_ledger(Work work) {
  decltype(work(std::declval<trace::Ledger&>())) result{};
  py::gil_scoped_release released;
  trace::guarded([&] { result = work(*trace::OpenLedger()); });
  return result;
}

}  // namespace anomaly::python
