// What Python asks the ledger, the stacks and the nodes.
#pragma once

#include "python/tensors.h"

namespace anomaly::python {

void bind_queries(py::module_& module);

}  // namespace anomaly::python
