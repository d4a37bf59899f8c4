#include "python/queries.h"

#include "python/exporter.h"
#include "python/with_ledger.h"
#include "trace/inspections.h"
#include "trace/reading.h"
#include "trace/tripwire.h"

namespace anomaly::python {
namespace {

using namespace trace;

py::list values_in(py::handle items) {
  std::vector<at::Tensor> tensors = tensors_in(items);
  Values values = with_ledger([&](Ledger& ledger) {
    Values found;
    for (const at::Tensor& tensor : tensors) {
      if (tensor.defined()) found.append(read_parts(ledger, tensor, trust_for_verdict(tensor)));
    }
    ledger.settle();
    return found;
  });
  return Exporter().values(values);
}

py::list inspections() {
  std::vector<Inspection> recent = with_ledger([](Ledger& ledger) {
    ledger.settle();
    return recent_inspections();
  });
  Exporter exporter;
  py::list converted;
  for (const Inspection& each : recent) {
    converted.append(py::make_tuple(exporter.stack(each.stack), exporter.values(each.values)));
  }
  return converted;
}

py::list take_accident() {
  ValuePtr accident = take_unheard_accident();
  return accident ? Exporter().findings({{"op", accident}}) : py::list();
}

std::vector<uintptr_t> take_spoiled() {
  std::vector<uintptr_t> addresses;
  for (const auto& storage : OpenLedger()->take_spoiled()) {
    addresses.push_back(reinterpret_cast<uintptr_t>(storage.get()));
  }
  return addresses;
}

py::list extents(const at::Tensor& tensor) {
  py::list found;
  for (const at::Tensor& plain : scannable_parts(tensor)) {
    Extent extent = extent_of(plain);
    found.append(
        py::make_tuple(reinterpret_cast<uintptr_t>(storage_of(plain)), extent.begin, extent.end));
  }
  return found;
}

py::object node_site(py::handle grad_fn) {
  compat::NodePtr node = node_in(grad_fn);
  const Record* record = node ? find_or_claim_record(*node) : nullptr;
  return record && record->stack ? Exporter().site(record->node_site(*node)) : py::none();
}

bool is_node_bad(py::handle grad_fn) {
  compat::NodePtr node = node_in(grad_fn);
  const Record* record = node ? find_record(*node) : nullptr;
  return record && with_ledger([&](Ledger& ledger) {
           ledger.settle();
           return record->gave_accident();
         });
}

py::dict sizes() {
  OpenLedger ledger;
  return py::dict(py::arg("storages") = ledger->memory.size(),
                  py::arg("events") = ledger->waiting_events(),
                  py::arg("stacks") = interned_stacks());
}

}  // namespace

void bind_queries(py::module_& module) {
  module.def("settle", [] { with_ledger([](Ledger& ledger) { return ledger.settle(), true; }); });
  module.def("values_in", values_in);
  module.def("inspections", inspections);
  module.def("take_accident", take_accident);
  module.def("take_spoiled", take_spoiled);
  module.def("extents", extents);
  module.def("node_site", node_site);
  module.def("is_node_bad", is_node_bad);
  module.def("unchecked", unchecked_counts);
  module.def("sizes", sizes);
  module.def("stack", [] { return Exporter().stack(capture_stack()); });
  module.def("outermost_modules", [] {
    py::list references;
    for (PyObject* reference : outermost_modules()) references.append(py::handle(reference));
    return references;
  });
}

}  // namespace anomaly::python
