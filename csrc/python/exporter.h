// The ledger's findings as the classes of anomaly/_native/records.py. The GIL is held, and the
// values have been blamed, so that they no longer change.
#pragma once

#include <unordered_map>

#include "python/tensors.h"
#include "trace/pass.h"

namespace anomaly::python {

// Trails share most of their sites and hops, and one exporter converts each of those once.
class Exporter {
 public:
  py::object stack(const trace::StackPtr& stack);
  py::object site(const trace::Site& site);
  py::object site(const trace::SitePtr& site);
  py::object value(const trace::ValuePtr& value, trace::Kinds kinds = ~trace::Kinds(0));
  py::list values(const trace::Values& values);
  py::list findings(const trace::Findings& findings);

 private:
  template <typename Pointer, typename Convert>
  py::object once(const Pointer& pointer, Convert convert);
  py::object origin(const std::shared_ptr<trace::Origin>& origin);
  py::object hop(const std::shared_ptr<const trace::Hop>& hop);

  std::unordered_map<const void*, py::object> done_;
};

}  // namespace anomaly::python
