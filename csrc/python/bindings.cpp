// The module that anomaly/_native/_C.pyi describes. Whatever may wait for a device lets the GIL go.

#include "python/host.h"
#include "python/queries.h"
#include "python/spans.h"
#include "python/watch.h"
#include "python/with_ledger.h"
#include "scan/cpu.h"
#include "trace/failure.h"
#include "trace/observer.h"

namespace anomaly::python {
namespace {

using namespace trace;

void switch_on(bool scanning, bool check_inf, bool any_accident, bool prompt) {
  if (!is_observer_installed()) reset_unchecked_counts();
  with_ledger([&](Ledger& ledger) {
    ledger.settle();  // under the options that its events were posted under
    if (!mode.scanning) ledger.memory.distrust_all();
    return true;
  });
  mode.scanning = scanning;
  mode.check_inf = check_inf;
  mode.any_accident = any_accident;
  mode.prompt = prompt;
  install_observer();
}

void switch_off() {
  remove_observer();
  mode.scanning = mode.any_accident = mode.prompt = false;
  with_ledger([](Ledger& ledger) {
    ledger.settle();
    ledger.memory.sweep();
    return true;
  });
  release_dead_stacks();
}

const char* scan_method(py::handle name) {
  c10::Device device(py::str(name).cast<std::string>());
  if (device.is_cpu() && !mode.defer_on_cpu) return scan::cpu_instruction_set();
  if (!device.is_cpu() && !device.has_index()) device.set_index(0);
  return OpenLedger()->scan_method(device);
}

void bind_mode(py::module_& module) {
  module.def("connect",
             [](py::object module_call_code, py::object on_accident, py::object on_inference) {
               set_module_call_code(module_call_code.ptr());
               host.on_accident = on_accident.release().ptr();
               host.on_inference = on_inference.release().ptr();
             });
  module.def("defer_on_cpu", [](bool defer) { mode.defer_on_cpu = defer; });
  module.def("switch_on", switch_on);
  module.def("switch_off", switch_off);
  module.def("is_observing", is_observer_installed);
  module.def("set_ignoring", [](bool on) { return std::exchange(ignoring, on); });
  module.def("is_ignoring", [] { return ignoring; });
  module.def("take_failure", [] { return untold_failure.exchange(nullptr); });
}

}  // namespace
}  // namespace anomaly::python

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  using namespace anomaly::python;
  connect_host();
  bind_mode(module);
  bind_spans(module);
  bind_queries(module);
  bind_watch(module);
  module.def("scan_method", scan_method);
  module.def("host_reads", anomaly::device::host_reads);
}
