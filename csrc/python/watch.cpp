#include "python/watch.h"

#include <cmath>
#include <cstring>
#include <vector>

#include "python/tensors.h"
#include "trace/plain.h"
#include "trace/tally.h"
// torch_compat.h has come first.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

namespace anomaly::python {
namespace {

template <typename T>
py::bytes bytes_of(const std::vector<T>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(T)};
}

scan::Tally tally_of(double number) {
  return {std::isnan(number), number == INFINITY, number == -INFINITY, std::abs(number)};
}

// Scans the gradient of each parameter, then each of the others: a tensor, a float or None. Gives
// the largest magnitudes as doubles, and (position, nan, +inf, -inf) for those that are not finite.
py::tuple survey(const py::list& parameters, const py::list& others) {
  std::vector<at::Tensor> tensors = tensors_in(parameters);
  for (at::Tensor& each : tensors) each = at::Tensor(each.grad());
  for (at::Tensor& each : tensors_in(others)) tensors.push_back(std::move(each));

  std::vector<scan::Tally> tallies;
  {
    py::gil_scoped_release while_a_device_works;
    tallies = trace::tally(tensors);
  }
  for (size_t i = 0; i < others.size(); ++i) {
    PyObject* other = PyList_GET_ITEM(others.ptr(), i);
    if (PyFloat_Check(other)) tallies[parameters.size() + i] = tally_of(PyFloat_AS_DOUBLE(other));
  }

  std::vector<double> largest(tallies.size());
  py::list flawed;
  for (size_t i = 0; i < tallies.size(); ++i) {
    const auto& [nan, positive_inf, negative_inf, finite] = tallies[i];
    largest[i] = finite;
    if (nan || positive_inf || negative_inf) {
      largest[i] = nan ? NAN : INFINITY;
      flawed.append(py::make_tuple(i, nan, positive_inf, negative_inf));
    }
  }
  return py::make_tuple(bytes_of(largest), flawed);
}

template <typename Visit>
void for_each_parameter(py::handle optimizer, Visit visit) {
  static const py::handle groups = PyUnicode_InternFromString("param_groups");
  static const py::handle params = PyUnicode_InternFromString("params");
  for (py::handle group : optimizer.attr(groups)) {
    for (py::handle parameter : group[params]) visit(parameter);
  }
}

// Changes when a dict in `by_value` gets another value, one in `by_key` another key, or an
// optimizer another parameter, and when `sample`, a tensor or None, moves to another device.
py::bytes fingerprint(const py::list& by_value, const py::list& by_key, const py::list& optimizers,
                      py::handle sample) {
  std::vector<size_t> marks;
  marks.reserve(4 * by_value.size());
  auto mark = [&](py::handle member) { marks.push_back(reinterpret_cast<size_t>(member.ptr())); };
  auto mark_members = [&](const py::list& tables, bool keys) {
    for (py::handle table : tables) {
      PyObject *key, *value;
      for (Py_ssize_t at = 0; PyDict_Next(table.ptr(), &at, &key, &value);)
        mark(keys ? key : value);
    }
  };
  mark_members(by_value, false);
  mark_members(by_key, true);
  for (py::handle optimizer : optimizers) for_each_parameter(optimizer, mark);
  if (THPVariable_Check(sample.ptr())) {
    marks.push_back(std::hash<c10::Device>()(THPVariable_Unpack(sample.ptr()).device()));
  }
  return bytes_of(marks);
}

// The version counter of each of the optimizer's parameters, as int64.
py::bytes versions(py::handle optimizer) {
  std::vector<int64_t> counters;
  for_each_parameter(optimizer, [&](py::handle each) {
    bool counts = THPVariable_Check(each.ptr()) && !THPVariable_Unpack(each.ptr()).is_inference();
    counters.push_back(counts ? THPVariable_Unpack(each.ptr())._version() : 0);
  });
  return bytes_of(counters);
}

// Null unless it is a torch.Tensor itself, whose values lie as they are in the CPU's memory.
const at::Tensor* simple_tensor(py::handle object) {
  if (reinterpret_cast<PyObject*>(Py_TYPE(object.ptr())) != THPVariableClass) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  bool simple = tensor.is_cpu() && trace::is_plain(tensor) && !tensor.is_conj() && !tensor.is_neg();
  return simple ? &tensor : nullptr;
}

// Null if there is anything in it but tuples, numbers, text and small simple tensors.
py::object copy_simple(py::handle value) {
  constexpr size_t kMostBytes = 1 << 20;  // beyond this, torch's parallel copy is faster
  PyObject* object = value.ptr();
  if (PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object) || value.is_none()) {
    return py::reinterpret_borrow<py::object>(value);
  }
  if (PyTuple_CheckExact(object)) {
    py::tuple copies(PyTuple_GET_SIZE(object));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i) {
      py::object copy = copy_simple(PyTuple_GET_ITEM(object, i));
      if (!copy) return {};
      PyTuple_SET_ITEM(copies.ptr(), i, copy.release().ptr());
    }
    return copies;
  }
  const at::Tensor* tensor = simple_tensor(value);
  if (!tensor || tensor->requires_grad() || !tensor->is_contiguous()) return {};
  size_t bytes = tensor->nbytes();
  if (bytes == 0 || bytes > kMostBytes) return {};
  at::Tensor copy = at::detail::empty_cpu(tensor->sizes(), tensor->scalar_type());
  std::memcpy(copy.mutable_data_ptr(), tensor->const_data_ptr(), bytes);
  return py::reinterpret_steal<py::object>(THPVariable_Wrap(std::move(copy)));
}

// What a micro-batch starts from: a copy of its arguments, or None if they are not simple; the
// state of torch's CPU generator; and whether autocast is on for any device.
py::tuple capture(py::handle arguments) {
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  at::Tensor state;
  {
    std::scoped_lock lock(generator.mutex());
    state = generator.get_state();
  }
  c10::DispatchKeySet excluded = c10::impl::tls_local_dispatch_key_set().excluded_;
  py::object copy = copy_simple(arguments);
  return py::make_tuple(copy ? copy : py::none(), state,
                        !excluded.isSupersetOf(c10::autocast_dispatch_keyset));
}

// The value of a simple floating-point tensor with one element, and None for anything else.
py::object read_scalar(py::handle object) {
  const at::Tensor* tensor = simple_tensor(object);
  if (!tensor || tensor->numel() != 1 || tensor->is_complex()) return py::none();
  auto format = device::format_of(tensor->scalar_type());
  if (!format) return py::none();
  return py::float_(scan::decode(tensor->const_data_ptr(), *format));
}

}  // namespace

void bind_watch(py::module_& module) {
  module.def("survey", &survey);
  module.def("fingerprint", &fingerprint);
  module.def("versions", &versions);
  module.def("capture", &capture);
  module.def("read_scalar", &read_scalar);
}

}  // namespace anomaly::python
