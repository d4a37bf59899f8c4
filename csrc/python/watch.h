// What Guard does on every step for each tensor and module, which would be slow in Python.
#pragma once

#include <pybind11/pybind11.h>

namespace anomaly::python {

// Adds survey() and identities(). Both need the GIL, and keep nothing.
void bind_watch(pybind11::module_& module);

}  // namespace anomaly::python
