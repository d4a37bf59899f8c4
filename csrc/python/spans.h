// A backward pass, an optimizer step and a compiled region, as Python brackets them.
#pragma once

#include "python/tensors.h"

namespace anomaly::python {

void bind_spans(py::module_& module);

}  // namespace anomaly::python
