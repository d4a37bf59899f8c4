#include "python/watch.h"

#include <limits>
#include <vector>

#include "python/tensors.h"
#include "trace/tally.h"

namespace anomaly::python {
namespace {

template <typename T>
py::bytes bytes_of(const std::vector<T>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)};
}

// Scans the gradient of each parameter, then each of the others. Gives the largest magnitudes as
// doubles, and (position, nan, positive_inf, negative_inf) for those that are not finite.
py::tuple survey(py::handle parameters, py::handle others) {
  std::vector<at::Tensor> tensors = tensors_in(parameters);
  for (at::Tensor& each : tensors) each = at::Tensor(each.grad());
  for (at::Tensor& each : tensors_in(others)) tensors.push_back(std::move(each));

  std::vector<scan::Tally> tallies;
  {
    py::gil_scoped_release while_a_device_works;
    tallies = trace::tally(tensors);
  }

  using Limits = std::numeric_limits<double>;
  std::vector<double> largest(tallies.size());
  py::list flawed;
  for (size_t i = 0; i < tallies.size(); ++i) {
    const auto& [nan, positive_inf, negative_inf, finite] = tallies[i];
    largest[i] = finite;
    if (nan || positive_inf || negative_inf) {
      largest[i] = nan ? Limits::quiet_NaN() : Limits::infinity();
      flawed.append(py::make_tuple(i, nan, positive_inf, negative_inf));
    }
  }
  return py::make_tuple(bytes_of(largest), flawed);
}

// The addresses of the values in some dicts, of the keys in others, and of the items in lists.
py::bytes identities(const py::list& by_value, const py::list& by_key, const py::list& lists) {
  std::vector<const void*> addresses;
  addresses.reserve(4 * by_value.size());
  auto add_members = [&](const py::list& tables, bool keys) {
    for (py::handle table : tables) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(table.ptr(), &at, &key, &value);) {
        addresses.push_back(keys ? key : value);
      }
    }
  };
  add_members(by_value, false);
  add_members(by_key, true);
  for (py::handle list : lists) {
    for (py::handle item : list) addresses.push_back(item.ptr());
  }
  return bytes_of(addresses);
}

}  // namespace

void bind_watch(py::module_& module) {
  module.def("survey", &survey);
  module.def("identities", &identities);
}

}  // namespace anomaly::python
