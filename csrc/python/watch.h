// What Guard does on every step. The step has just emptied the caches, so that each call from
// Python into torch costs microseconds. These few calls stand for dozens.
#pragma once

#include <pybind11/pybind11.h>

namespace anomaly::python {

// The functions need the GIL, and keep nothing between calls.
void bind_watch(pybind11::module_& module);

}  // namespace anomaly::python
