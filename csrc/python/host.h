// Gives the tracer and the devices the few things that only Python knows.
#pragma once

namespace anomaly::python {

// Once, when the extension is loaded.
void connect_host();

}  // namespace anomaly::python
